"""Generation of a case: a process, its logging controller, its objective and its historian."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from leeway.data.task import Task
from leeway.errors import InputError, require_known
from leeway.plants.base import Plant
from leeway.plants.field import families
from leeway.plants.field.building import build_building_case
from leeway.plants.field.case import FieldCase, ManualOperation
from leeway.plants.field.constrained import (
    build_economic_case,
    build_preview_case,
    build_purity_case,
)
from leeway.plants.field.dynamics import Servo
from leeway.plants.field.families import LOG_ROW_COUNT, Rng, draw_log_uniform
from leeway.plants.field.historian import Historian
from leeway.plants.field.pid import PidLoop, list_loop_names, tune_loops
from leeway.plants.field.reconstructions import build_column_case, build_emps_case
from leeway.plants.field.scoring import NOMINAL_PLANT, simulate_variants
from leeway.plants.field.simulation import Process, Trajectory

_LINEAR_FAMILIES = (
    "self-regulating",
    "dead-time",
    "integrating",
    "inverse-response",
    "underdamped",
    "2x2",
    "3x3",
    "4x4",
)
_NONLINEAR_GENERATORS = {
    "ph": families.draw_ph_process,
    "reactor": families.draw_reactor_process,
    "valve": families.draw_valve_process,
    "servo": families.draw_servo_process,
}
_GENERATORS = {
    name: partial(families.draw_linear_process, name) for name in _LINEAR_FAMILIES
} | _NONLINEAR_GENERATORS
FAMILIES = tuple(_GENERATORS)
NONLINEAR_FAMILIES = tuple(_NONLINEAR_GENERATORS)
# Development uses seeds below 100 of these families. Seeds from 1000 of all families are held out.
DEVELOPMENT_FAMILIES = tuple(x for x in FAMILIES if x not in {"underdamped", "3x3", "reactor"})
FIRST_HELD_OUT_SEED = 1000
RECONSTRUCTIONS = {"column": build_column_case, "emps": build_emps_case}
_BASE_FAMILIES = "self-regulating", "2x2", "dead-time"  # Seeds take them in turn.
# Their tasks have constraints or previews, so they have a benchmark of their own.
CONSTRAINED_FAMILIES = {
    "building": build_building_case,
    "economic": lambda seed: build_economic_case(generate_base_case(seed), seed),
    "preview": lambda seed: build_preview_case(generate_base_case(seed), seed),
    "purity": build_purity_case,
}

_EPISODE_LENGTH_RANGE = (1500, 3600)  # Periods.
_EPISODE_RESPONSE_TIMES = 20
_PILOT_SEED, _PILOT_EPISODE_COUNT = 2**31, 32  # The run that scales the objective and the limits.
_TRIP_MARGIN = 0.3  # Beyond the pilot run's extremes, as a fraction of the distance between them.


def generate_base_case(seed: int) -> FieldCase:
    """Return the case whose task the `economic` and the `preview` case of `seed` restate."""
    return generate_case(_BASE_FAMILIES[seed % len(_BASE_FAMILIES)], seed)


def generate_case(family: str, seed: int) -> FieldCase:
    """Return the case `seed` of `family`, a name in any of the three groups of families."""
    require_known("field family", [family], [*FAMILIES, *RECONSTRUCTIONS, *CONSTRAINED_FAMILIES])
    if seed < 0:
        raise InputError(f"seed is {seed}; give a nonnegative integer.")
    if family in CONSTRAINED_FAMILIES:
        return CONSTRAINED_FAMILIES[family](seed)
    if family in RECONSTRUCTIONS:
        case = RECONSTRUCTIONS[family](seed)
        return replace(case, description=describe_case(case))
    rng = np.random.default_rng([seed, *family.encode()])
    process = _GENERATORS[family](rng)
    if process.dynamics.has_valves and rng.random() < 0.27:
        stiction = np.zeros(process.loop_count)
        stiction[rng.integers(process.loop_count)] = draw_log_uniform(rng, 0.003, 0.02)
        process = replace(process, stiction=stiction, slip_ratio=rng.uniform(0.2, 1))
    loops, detuning = _draw_loops(process, rng)
    is_servo = isinstance(process.dynamics, Servo)
    response_time = 0 if is_servo else families.compute_response_time(process.dynamics)
    length = round(np.clip(_EPISODE_RESPONSE_TIMES * response_time, *_EPISODE_LENGTH_RANGE))
    case = FieldCase(family, seed, process, loops, length)
    pilot = simulate_variants(
        case, case.pid_policy, 2, [NOMINAL_PLANT], _PILOT_EPISODE_COUNT, _PILOT_SEED
    )
    task, objective = _draw_objective(process, pilot, rng)
    manual = ManualOperation()
    if not is_servo and rng.random() < 0.35:
        manual = ManualOperation(
            rate=int(rng.integers(1, 5)) / LOG_ROW_COUNT,
            period_count=round(np.clip(response_time * rng.uniform(3, 8), 50, 600)),
            bump_size=float(np.max(process.conditions.input_loads.high)) * rng.uniform(0.7, 2),
            max_errors=np.ptp(pilot.readings[..., : process.loop_count], axis=(0, 1)) / 4,
        )
    case = replace(
        case,
        process=replace(process, task=task),
        historian=_draw_historian(process, rng),
        manual_operation=manual,
    )
    return replace(case, description=describe_case(case) | objective | {"detuning": detuning})


def build_plant(name: str) -> Plant:
    """Return the plant named `field:FAMILY:SEED`."""
    family, _, seed = name.removeprefix("field:").partition(":")
    if not seed.isdecimal():
        raise InputError(f"The plant '{name}' has no seed. Give field:FAMILY:SEED, as field:ph:0.")
    return generate_case(family, int(seed)).plant


def describe_case(case: FieldCase) -> dict[str, Any]:
    """Return the features of a case, as JSON values."""
    process, conditions, historian = case.process, case.process.conditions, case.historian
    setpoint_rate = conditions.setpoints.step_rate * process.loop_count
    return {
        "family": case.family,
        "seed": case.seed,
        "period": case.task.period,
        "loop_count": process.loop_count,
        "episode_length": case.episode_length,
        "max_dead_time_periods": max(x.dead_time for r in process.dynamics.linearize() for x in r),
        "has_measured_disturbance": bool(case.task.disturbances),
        "has_output_load": bool(np.any(conditions.output_loads.high)),
        "noise_std": conditions.noise_std.tolist(),
        "stiction": float(np.max(process.stiction)),
        "expected_setpoint_moves": round(setpoint_rate * LOG_ROW_COUNT),
        "manual_spells": round(case.manual_operation.rate * LOG_ROW_COUNT),
        "has_derivative": any(x.derivative_time for x in case.true_loops),
        "setpoint_weight": case.true_loops[0].setpoint_weight,
        "historian_noise": historian.has_own_noise,
        "historian_quantization": bool(np.any(historian.resolutions)),
        "historian_compression": bool(np.any(historian.deadbands)),
        "has_failure_rule": case.task.failure is not None,
    }


def _draw_loops(process: Process, rng: Rng) -> tuple[tuple[PidLoop, ...], float]:
    """Return the logging controller, and its detuning: 1 is tight and 6 is sluggish."""
    detuning, servo = draw_log_uniform(rng, 1, 6), process.dynamics
    if not isinstance(servo, Servo):
        has_derivative = rng.random() < 0.3
        weight = round(rng.uniform(0, 0.8), 1) if rng.random() < 0.3 else 1
        return tune_loops(process, detuning, has_derivative, weight)
    # A proportional position loop around a PI velocity loop, written as the equivalent PID.
    bandwidth = 0.35 / (servo.dead_time + 2) / np.sqrt(detuning)  # Radians per period.
    position_gain, reset_rate = bandwidth / rng.uniform(3, 5), bandwidth / rng.uniform(4, 10)
    total_rate, period = position_gain + reset_rate, process.task.period or 1
    scale = process.action_spans[0] / process.measurement_spans[0]
    loop = PidLoop(
        *list_loop_names(process.task)[0],
        gain=float(scale * bandwidth / servo.acceleration * total_rate),
        integral_time=float(period * total_rate / (position_gain * reset_rate)),
        derivative_time=float(period / total_rate),
        setpoint_weight=float(position_gain / total_rate),
    )
    return (loop,), detuning


def _draw_objective(process: Process, pilot: Trajectory, rng: Rng) -> tuple[Task, dict[str, Any]]:
    """Return the task with its reward and failure rule, and their features.

    The weights and limits are scaled by the logging controller's results in `pilot`, as an engineer
    would scale them by the plant's present operation.
    """
    count, task = process.loop_count, process.task
    outputs = pilot.readings[:, 1:, :count]
    errors = np.abs(outputs - pilot.readings[:, :-1, -count:])
    travels = np.abs(np.diff(pilot.applied, axis=1)).mean(axis=(0, 1))
    travel_share, kind = draw_log_uniform(rng, 0.03, 0.4), rng.random()
    is_quadratic, has_soft_limit = kind < 0.2, kind > 0.8
    error_costs = (errors**2 if is_quadratic else errors).mean(axis=(0, 1))
    loop_costs = error_costs[0] * np.r_[1, rng.uniform(0.5, 2, count - 1)]
    terms = []
    for i, (measurement, setpoint, action) in enumerate(list_loop_names(task)):
        error = f"{measurement} - {setpoint}"
        error_term = f"({error}) ** 2" if is_quadratic else f"abs({error})"
        weight = f"{loop_costs[i] / error_costs[i]:.2g} * " if i else ""
        move_weight = travel_share / (1 - travel_share) * loop_costs[i] / travels[i]
        terms += [weight + error_term, f"{move_weight:.2g} * abs(change({action}))"]
    first_name = next(iter(task.observations))
    if has_soft_limit:
        # Above nearly every setpoint, so that only loads and overshoots cross it.
        limit = max(np.quantile(outputs[..., 0], 0.97), pilot.readings[..., -count].max())
        terms.append(f"{rng.integers(3, 11)} * max({first_name} - {limit:.5g}, 0)")
    rules = []
    if rng.random() < 0.5:
        lows, highs = outputs.min(axis=(0, 1)), outputs.max(axis=(0, 1))
        margins, (sensor_lows, sensor_highs) = (
            _TRIP_MARGIN * (highs - lows),
            process.measurement_ranges,
        )
        for i, name in enumerate(task.observations):
            if (limit := lows[i] - margins[i]) > sensor_lows[i]:
                rules.append(f"{name} < {limit:.4g}")
            if (limit := highs[i] + margins[i]) < sensor_highs[i]:
                rules.append(f"{name} > {limit:.4g}")
    formulas = {"reward": "-" + " - ".join(terms), "failure": " or ".join(rules) or None}
    features = {
        "travel_share": travel_share,
        "has_quadratic_error": is_quadratic,
        "has_soft_limit": has_soft_limit,
    }
    return Task.model_validate(task.model_dump() | formulas), features


def _draw_historian(process: Process, rng: Rng) -> Historian:
    if rng.random() < 0.25:
        return Historian()
    while not (features := rng.random(3) < 0.6).any():
        pass
    noise_std = process.conditions.noise_std * process.measurement_spans
    # Setpoints are stored exactly.
    scales = np.r_[noise_std, np.zeros(process.loop_count), 1e-3 * process.action_spans]
    resolutions = scales * draw_log_uniform(rng, 0.3, 2)
    deadbands = scales * draw_log_uniform(rng, 0.7, 3)
    return Historian(
        bool(features[0]),
        features[1] * np.array([float(f"{x:.1g}") for x in resolutions]),
        features[2] * deadbands,
    )
