"""The default method: model-based offline RL that corrects the logged controller.

The input is a log of a plant under its existing controller, and optionally an inexact simulator.
The output is one policy with a dial in [0, 1]. Dial 0 is the existing controller, and a higher dial
relies more on a model of the plant. The policy is trained by backpropagation through that model,
under domain randomization, and the verdict on it comes from off-policy evaluation (`leeway.ope`).

The log decides the class of the model, which is the setting `dynamics`:

- `identified`: transfer functions, where PID loops wrote the log and the task is to track targets.
  Training starts from the tuned linear MPC, and learns what that misses. See the module of that
  name.
- `neural`: an ensemble of networks, for every other plant, such as a robot. Training starts from a
  clone of the logged policy. See the module of that name.
- `planning`: transfer functions too, where the task has constraints, previews or discrete actions.
- `unidentified`: none, where PID loops wrote the log and it shows no action's effect.
"""

from leeway.methods.base import DerivationInputs, Method, Overrides, Policy
from leeway.methods.common.planning.stage import PLANNING_KEYS
from leeway.methods.leeway import identified, neural, planning, unidentified
from leeway.methods.leeway.settings import LeewaySettings
from leeway.models.ood import SupportBounds
from leeway.simulators.base import Simulator
from leeway.sysid.analysis import LogAnalysis
from leeway.training.stage import Problem, Stage, State

_MODULES = {
    "identified": identified,
    "neural": neural,
    "planning": planning,
    "unidentified": unidentified,
}
_REVISIONS = {"identified": 2, "neural": 1, "planning": 2, "unidentified": 1}


def derive_settings(inputs: DerivationInputs) -> Overrides:
    """Choose the class of the model, unless the user has, and return its settings for this log."""
    dynamics = inputs.overrides.get("dynamics")
    if dynamics == "planning" or inputs.analysis.log.task.planning_keys:
        return planning.derive_settings(inputs)
    if dynamics == "unidentified" or unidentified.is_suitable(inputs):
        return unidentified.derive_settings(inputs)
    if dynamics is None and identified.is_suitable(inputs):
        if planning.is_suitable(inputs):
            return planning.derive_settings(inputs)
        dynamics = "identified"
    if dynamics == "identified":
        return identified.derive_settings(inputs)
    settings = neural.derive_settings(inputs)
    if unidentified.shows_no_effect(inputs):
        return {**settings, **unidentified.CLONE_ONLY_SETTINGS}
    return settings


def build_problem(
    settings: LeewaySettings, analysis: LogAnalysis, simulator: Simulator | None
) -> Problem:
    return _MODULES[settings.dynamics].build_problem(settings, analysis, simulator)


def build_stages(settings: LeewaySettings, problem: Problem) -> list[Stage]:
    return _MODULES[settings.dynamics].build_stages(settings, problem)  # ty: ignore[invalid-argument-type]


def build_policy(state: State) -> Policy:
    """Return the function to export, given the final state of the `improve` stage."""
    return state.select_action


def get_support(state: State) -> SupportBounds:
    return state.support


LEEWAY = Method(
    "leeway",
    LeewaySettings,
    {},
    build_stages,
    build_policy,
    has_dial=True,
    derive_settings=derive_settings,
    build_problem=build_problem,
    get_support=get_support,
    planning_keys=PLANNING_KEYS,
    revision=lambda settings: _REVISIONS[settings["dynamics"]],
)
