"""The registry of dial search strategies."""

from typing import TYPE_CHECKING

from leeway.errors import build_unknown_name_error
from leeway.registry import Registry

if TYPE_CHECKING:
    from leeway.tuning.strategy import Strategy

STRATEGIES: Registry[type[Strategy]] = Registry(
    {
        "autopilot": "leeway.tuning.autopilot:Autopilot",
        "inc-con": "leeway.tuning.line_search:IncCon",
        "inc-beh": "leeway.tuning.line_search:IncBeh",
        "greedy": "leeway.tuning.line_search:Greedy",
        "pso": "leeway.tuning.gradient_free:PSO",
        "scr": "leeway.tuning.gradient_free:Scr",
        "de": "leeway.tuning.gradient_free:DE",
        "ngopt": "leeway.tuning.gradient_free:NGOpt",
    }
)


def parse_strategy_name(raw_name: str) -> str:
    """Return the key of `STRATEGIES` for `raw_name`, ignoring case and reading `_` as `-`."""
    name = raw_name.strip().lower().replace("_", "-")
    if name not in STRATEGIES:
        raise build_unknown_name_error("strategy", raw_name, STRATEGIES)
    return name
