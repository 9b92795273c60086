"""Converts the array layouts of d3rlpy, NeoRL and replay buffers to D4RL's keys."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from leeway.errors import InputError

# The usual names of each array, in order of precedence. `done` marks any end of an episode.
_ARRAY_NAMES = {
    "observations": "observations observation obs states state",
    "next_observations": "next_observations next_observation next_obs obs2 next_states next_state",
    "actions": "actions action act acts",
    "rewards": "rewards reward rew rews",
    "terminals": "terminals terminal terminated terminateds terminations",
    "timeouts": "timeouts timeout truncated truncateds truncations",
    "done": "done dones",
}


class Episode(NamedTuple):
    observations: Any  # Has one row more than `actions` if the final observation was stored.
    actions: Any
    rewards: Any
    failed: bool


@dataclass(frozen=True, eq=False)
class _RenamedArrays(Mapping[str, Any]):
    """A view under other names, which loads no array that is not read."""

    arrays: Mapping[str, Any]
    names: dict[str, str]  # The source's name of each array.

    def __getitem__(self, key: str) -> Any:
        return self.arrays[self.names[key]]

    def __contains__(self, key: object) -> bool:
        return key in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def holds_transitions(arrays: Mapping[str, Any]) -> bool:
    """Return whether the arrays have a library's layout, and are not one vector for each signal."""
    names = {str(name).lower() for name in arrays}
    keys = {key for key, aliases in _ARRAY_NAMES.items() if not names.isdisjoint(aliases.split())}
    return len(keys) >= 2 or not names.isdisjoint({"observations", "num_episodes"})


def convert_to_d4rl(arrays: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `arrays` under D4RL's keys. An unrecognized layout is returned unchanged."""
    try:
        if "num_episodes" in arrays:
            return concatenate_episodes(_iterate_d3rlpy_episodes(arrays))
        if "discrete_action" in arrays:
            return _convert_d3rlpy_v1(arrays)
        if (names := _find_array_names(arrays)) is not None:
            return _convert_renamed(arrays, names)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"its arrays are incomplete or ragged ({error}). Save it again.") from None
    return arrays


def concatenate_episodes(episodes: Iterable[Episode]) -> dict[str, np.ndarray]:
    """Return the episodes as flat arrays under D4RL's keys."""
    parts: list[dict[str, np.ndarray]] = []
    for observations, actions, rewards, failed in episodes:
        step_count = len(actions)
        is_last = np.arange(step_count) == step_count - 1
        parts.append(
            {
                "observations": observations[:step_count],
                "actions": actions,
                "rewards": np.ravel(rewards),
                "terminals": is_last & failed,
                "timeouts": is_last & (not failed),
                **(
                    {"next_observations": observations[1:]}
                    if len(observations) > step_count
                    else {}
                ),
            }
        )
    if not parts:
        raise InputError("it holds no episode. Save it again.")
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _iterate_d3rlpy_episodes(arrays: Mapping[str, Any]) -> Iterable[Episode]:
    for i in range(int(np.asarray(arrays["num_episodes"]))):
        keys = [f"observations_{i}"] if f"observations_{i}" in arrays else []
        while (part := f"observations_{i}_{len(keys)}") in arrays:  # A tuple observation's parts.
            keys.append(part)
        observations = np.column_stack([np.asarray(arrays[key]) for key in keys])
        actions, rewards = (np.asarray(arrays[f"{key}_{i}"]) for key in ("actions", "rewards"))
        yield Episode(observations, actions, rewards, bool(np.asarray(arrays[f"terminated_{i}"])))


def _convert_d3rlpy_v1(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if "version" not in arrays:
        raise InputError("d3rlpy 0.x stored its rewards a row late. Load and dump it with 1.x.")
    converted = {key: np.asarray(arrays[key]) for key in ("observations", "actions", "rewards")}
    is_terminal, is_end = (np.ravel(arrays[key]) != 0 for key in ("terminals", "episode_terminals"))
    return converted | {"terminals": is_terminal, "timeouts": is_end & ~is_terminal}


def _find_array_names(arrays: Mapping[str, Any]) -> dict[str, str] | None:
    """Return the source's name of each array that it has, or None if it has only D4RL's."""
    spellings = {str(name).lower(): name for name in arrays}
    names = {
        key: found[0]
        for key, aliases in _ARRAY_NAMES.items()
        if (found := [spellings[x] for x in aliases.split() if x in spellings])
    }
    if "terminals" in names and ("timeouts" in names or names["terminals"] == "terminals"):
        names.pop("done", None)
    return names if any(key != name or key == "done" for key, name in names.items()) else None


def _convert_renamed(arrays: Mapping[str, Any], names: dict[str, str]) -> Mapping[str, Any]:
    others = {key: key for key in arrays if key not in names.values()}
    converted = _RenamedArrays(arrays, others | names)
    if "done" not in converted:
        return converted
    is_done = np.ravel(converted["done"]) != 0
    is_end = is_done.copy()
    if "index" in converted:  # NeoRL's holds episode ends in a file, and starts once loaded.
        is_end |= np.isin(np.arange(1, len(is_done) + 1), np.ravel(converted["index"]))
    if "terminals" in converted:
        is_terminal = np.ravel(converted["terminals"]) != 0
    elif "timeouts" in converted:
        is_end |= (is_timeout := np.ravel(converted["timeouts"]) != 0)
        is_terminal = is_done & ~is_timeout
    else:
        is_terminal = is_done & ~_mark_step_limits(is_end, is_neorl="index" in converted)
    flags = {"terminals": is_terminal, "timeouts": is_end & ~is_terminal}
    return ChainMap(flags, cast(dict[str, Any], converted))


def _mark_step_limits(is_end: np.ndarray, is_neorl: bool) -> np.ndarray:
    """Mark the episodes of the greatest length if there are several, which shows a step limit."""
    lengths = np.diff(np.union1d(np.flatnonzero(is_end) + 1, [0, len(is_end)]))
    is_longest = lengths == lengths.max()
    # NeoRL's plants all have a limit. Elsewhere, two equal lengths may be a coincidence.
    has_limit = is_longest.sum() >= (2 if is_neorl else 3) or is_longest.all()
    return np.repeat(is_longest & has_limit, lengths)
