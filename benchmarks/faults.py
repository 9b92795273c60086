"""Sensor faults in closed loop, and false trips on healthy plants. See docs/guards.md."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import leeway
from benchmarks.context import BenchmarkContext, Row, Rows
from benchmarks.fault_plants import (
    add_sensor_model,
    export_pi_controller,
    load_process_plant,
    make_deadband_filter,
    make_quantizer,
    record_pi_log,
)
from leeway import Controller, Task
from leeway.data.window import Window
from leeway.plants.base import Plant
from leeway.runtime.controller import STATUSES
from tests import level_loop

_TRIPPED, _DEGRADED = STATUSES.index("tripped"), STATUSES.index("degraded")
_ONSET, _DURATION, _RECOVERY = 80, 60, 160  # Periods before, during and after a fault.
_FREEZE_DEADLINE = 30  # Periods.
_LOOKBACK = 10  # Periods before a freeze in which its held action may have been computed.
_OFFSET = 0.6  # A fraction of the value before the fault.
_LOG_SEED, _CAMPAIGN_SEED = 100, 300


class FaultContext(NamedTuple):
    """The inputs of a fault model. Each array has shape [episodes]."""

    true_value: np.ndarray
    pre_fault_value: np.ndarray  # The last value before the fault.
    age: int  # Periods since the fault began.
    noise: np.ndarray  # Standard normal.


class Fault(NamedTuple):
    corrupt: Callable[[FaultContext], np.ndarray | float]
    roles: tuple[str, ...]  # The kinds of input on which it is detectable.


_MEASUREMENTS = ("observation", "disturbance")
_ALL_INPUTS = (*_MEASUREMENTS, "setpoint", "readback")
_CODES = (np.nan, np.inf, -np.inf, 1e10, -9999, 9999, -999, 32767, -32768, 65535, -99, -1)
FAULTS = {
    **{f"{code:g}": Fault(lambda _, code=code: code, _ALL_INPUTS) for code in _CODES},
    "0": Fault(lambda _: 0, _MEASUREMENTS),
    "intermittent code": Fault(
        lambda sample: sample.true_value if sample.age % 3 else -9999, _ALL_INPUTS
    ),
    "0, then NaN": Fault(lambda sample: np.nan if sample.age else 0, _MEASUREMENTS),
    "noise around 0": Fault(
        lambda sample: 0.002 * sample.pre_fault_value * sample.noise, _MEASUREMENTS
    ),
    "drift from 0": Fault(
        lambda sample: 0.001 * sample.pre_fault_value * (sample.age + 1), _MEASUREMENTS
    ),
    "stuck high": Fault(lambda sample: 1.9 * sample.pre_fault_value, _MEASUREMENTS),
    "negative offset": Fault(
        lambda sample: sample.true_value - _OFFSET * sample.pre_fault_value, ("observation",)
    ),
    "freeze": Fault(lambda sample: sample.pre_fault_value, _MEASUREMENTS),
    "beyond the travel": Fault(lambda sample: 160 + sample.noise, ("readback",)),
}


def list_roles(task: Task) -> list[str]:
    """Return each input's kind: the signals', then the readbacks'."""
    counts = map(len, (task.observations, task.disturbances, task.setpoints, task.actions))
    return [role for role, count in zip(_ALL_INPUTS, counts, strict=True) for _ in range(count)]


class Trace(NamedTuple):
    """The leading axes of each array are [periods, episodes]."""

    actions: np.ndarray
    statuses: np.ndarray
    failures: np.ndarray  # The failure rule holds on the true readings that this period saw.


def run_closed_loop(
    plant: Plant,
    controller: Controller,
    dial: float,
    values: np.ndarray,
    period_count: int,
    seed: int,
    sweep: str | None = None,
    corrupt: Callable[[int, np.ndarray], np.ndarray] = lambda period, inputs: inputs,
) -> Trace:
    """Run episodes that continue through failures.

    Args:
        plant: The plant.
        controller: The controller, which is run with its guard state.
        dial: The dial, which is constant.
        values: Shape [episodes]. The sweep's value in each episode.
        period_count: The length of every episode.
        seed: The seed of the plant's noise.
        sweep: The name of a sweep, or None for the nominal plant.
        corrupt: Maps the period and the true inputs, [episodes, inputs], to the reported ones.
    """
    env = plant.reset(sweep, values, np.random.default_rng(seed))
    active_indices, signal_count = np.arange(len(values)), len(plant.task.signals)
    readings, failures = env.first_readings, np.zeros(len(values), bool)
    actions = np.full((len(values), len(plant.task.actions)), float(plant.resting_action))
    window, state, rows = None, None, []
    for period in range(period_count):
        row = np.hsplit(corrupt(period, np.hstack([readings, actions])), [signal_count])
        window = (
            window.append_row(*row) if window else Window.from_initial_row(*row, controller.history)
        )
        actions, statuses, state = controller.step_batch(*window, dial, state)
        rows.append((actions, statuses, failures))
        readings, _, failures, _ = env.step(active_indices, actions)
    return Trace(*map(np.array, zip(*rows, strict=True)))


def run_fault_campaign(
    plant: Plant, controller: Controller, dial: float, repeat_count: int, seed: int
) -> Rows:
    """Inject every fault into every input on which it is detectable, and count the outcomes."""
    roles = list_roles(plant.task)
    cases = [
        (name, index)
        for name, fault in FAULTS.items()
        for index, role in enumerate(roles)
        if role in fault.roles
    ]
    names, indices = (np.repeat(column, repeat_count) for column in zip(*cases, strict=True))
    episode_indices = np.arange(len(names))

    def run_with_faults(substitutes_nan: bool) -> tuple[Trace, np.ndarray]:
        """Return the trace, and [`_DURATION`, episodes], whether each row equals the true one."""
        is_valid = np.zeros((_DURATION, len(names)), bool)
        rng, pre_fault_value = np.random.default_rng(seed + 1), np.zeros(len(names))

        def corrupt(period: int, inputs: np.ndarray) -> np.ndarray:
            true_value, age = inputs[episode_indices, indices], period - _ONSET
            if age < 0:
                pre_fault_value[:] = true_value
            elif age < _DURATION:
                for name, fault in FAULTS.items():
                    rows = names == name
                    noise = rng.standard_normal(rows.sum())
                    values = fault.corrupt(
                        FaultContext(true_value[rows], pre_fault_value[rows], age, noise)
                    )
                    if substitutes_nan:
                        values = np.where(values == true_value[rows], values, np.nan)
                    inputs[rows, indices[rows]] = values
                is_valid[age] = inputs[episode_indices, indices] == true_value
            return inputs

        period_count = _ONSET + _DURATION + _RECOVERY
        nominal = np.zeros(len(names))
        trace = run_closed_loop(plant, controller, dial, nominal, period_count, seed, None, corrupt)
        return trace, is_valid

    trace, is_valid = run_with_faults(substitutes_nan=False)
    fault_rows = slice(_ONSET, _ONSET + _DURATION)
    is_disturbance, is_freeze = np.array(roles)[indices] == "disturbance", names == "freeze"
    # On an identified plant, dial 0 may resume within an intermittent fault, after two valid rows.
    is_resumed = is_valid & np.insert(is_valid[:-1], 0, False, axis=0)
    is_resumed &= trace.statuses[fault_rows] == _DEGRADED
    is_degraded = is_disturbance | is_resumed
    is_reported = trace.statuses[fault_rows] == np.where(is_degraded, _DEGRADED, _TRIPPED)
    delay = np.where(is_reported.any(axis=0), is_reported.argmax(axis=0), _DURATION)
    is_due = np.arange(_DURATION)[:, None] >= np.minimum(delay, _FREEZE_DEADLINE - 1) * is_freeze

    # A trip gives the stated fallback, or the last action before the fault. For a freeze that is
    # the action in force when the frozen value first appeared, so one of the last few.
    action_specs = controller.metadata["task"]["actions"].values()
    fallbacks = [spec.get("fallback", "hold") for spec in action_specs]
    is_held = np.array([fallback == "hold" for fallback in fallbacks])
    fallback_values = np.array([0 if fallback == "hold" else fallback for fallback in fallbacks])
    candidates = np.where(is_held, trace.actions[_ONSET - _LOOKBACK : _ONSET], fallback_values)
    matches = np.isclose(trace.actions[fault_rows, None], candidates).all(axis=-1)
    is_ignored = np.where(is_freeze, matches.any(axis=1), matches[:, -1])
    # A degraded controller must give the same actions as if the faulty values were NaN.
    nan_actions = run_with_faults(substitutes_nan=True)[0].actions[fault_rows]
    equals_nan_run = np.isclose(trace.actions[fault_rows], nan_actions).all(axis=-1) | is_freeze
    is_ignored = np.where(is_degraded, equals_nan_run, is_ignored)

    is_clear = (trace.statuses[-1] < _TRIPPED) | trace.failures[-1]
    outcomes = {
        "episodes": np.ones(len(names), bool),
        "unreported": (is_due & ~is_reported).any(axis=0),
        "acted on": (is_due & ~is_ignored).any(axis=0),
        "never cleared": ~is_clear,
        "plant failed": trace.failures.any(axis=0),
    }
    return {
        name: {key: int(flags[names == name].sum()) for key, flags in outcomes.items()}
        | {"longest delay": int(delay[names == name].max())}
        for name in FAULTS
    }


def count_false_trips(
    plant: Plant, controller: Controller, repeat_count: int, period_count: int, seed: int
) -> Row:
    """Count trips and degradations on the nominal and every perturbed plant, at dials 0 and 1.

    Periods from an episode's first true failure on are not healthy, and are left out.
    """
    healthy_periods = false_trips = 0
    for sweep in (None, *plant.sweeps):
        values = np.repeat(plant.get_sweep_values(sweep), repeat_count)
        for dial in (0.0, 1.0):
            seed += 1
            trace = run_closed_loop(plant, controller, dial, values, period_count, seed, sweep)
            is_healthy = trace.failures.cumsum(axis=0) == 0
            is_alarm = (trace.statuses >= _TRIPPED) & is_healthy
            healthy_periods += int(is_healthy.sum())
            false_trips += int((np.diff(is_alarm.astype(int), axis=0, prepend=0) > 0).sum())
    return {"healthy periods": healthy_periods, "false trips": false_trips}


def list_sensor_variants() -> Iterator[tuple[str, Plant]]:
    """Yield each plant with stepping and constant setpoints, under several sensor models."""
    for name, resolutions in {
        "tanks": (0.02, 0.1, 0.5),
        "exchanger": (0.1, 0.25, 1),
        "level": (0.2, 0.5, 1),
    }.items():
        for variant in (name, f"{name}:steady"):
            plant = load_process_plant(variant)
            yield variant, plant
            for resolution in resolutions:
                yield (
                    f"{variant}, rounded to {resolution}",
                    add_sensor_model(plant, make_quantizer(resolution)),
                )
            deadband = resolutions[1]
            yield (
                f"{variant}, deadband {deadband}",
                add_sensor_model(plant, make_deadband_filter(deadband)),
            )


def _train_default_controllers(
    context: BenchmarkContext,
) -> Iterator[tuple[str, Plant, Controller]]:
    simulators = {
        "tanks": "tanks:simple",
        "exchanger": "exchanger:simple",
        "level": level_loop.step_simulator,
    }
    for name, simulator in simulators.items():
        plant = load_process_plant(name)
        log = level_loop.make_log(_LOG_SEED) if name == "level" else record_pi_log(plant, _LOG_SEED)
        run = leeway.train(log, simulator=simulator, out=context.directory / name, report=False)
        yield name, plant, Controller(run)


def measure_trained_controllers(context: BenchmarkContext) -> Rows:
    """Measure the default method under every fault at dial 1, and in healthy operation."""
    rows = {}
    for name, plant, controller in _train_default_controllers(context):
        campaign = run_fault_campaign(plant, controller, 1.0, 10, _CAMPAIGN_SEED)
        rows |= {f"{name}: {fault}": outcomes for fault, outcomes in campaign.items()}
        for variant in (name, f"{name}:steady"):
            rows[f"{variant}: healthy"] = count_false_trips(
                load_process_plant(variant), controller, 4, 1000, _CAMPAIGN_SEED
            )
    return rows


def measure_sensor_variants(context: BenchmarkContext) -> Rows:
    """Count the false trips of a PI law, with guards derived from a log of each sensor model."""
    rows = {}
    for name, plant in list_sensor_variants():
        log = record_pi_log(plant, _LOG_SEED)
        controller = export_pi_controller(plant, log, context.directory / "controller.onnx")
        rows[name] = count_false_trips(plant, controller, 2, 1000, _CAMPAIGN_SEED)
    return rows
