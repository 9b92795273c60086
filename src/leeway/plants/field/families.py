"""The distributions of each family's dynamics, instruments and operating conditions.

Time is in periods, and amplitudes are fractions of a range. The bounds of the distributions are
design choices, which `docs/reference/field.md` lists.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leeway.data.signals import Action, Disturbance, Observation, Setpoint
from leeway.data.task import Task
from leeway.plants.field import reactor
from leeway.plants.field.dynamics import Channel, Curve, Dynamics, Servo, TransferMatrix
from leeway.plants.field.scenario import Conditions, RandomSignal, Values
from leeway.plants.field.simulation import Process

LOG_ROW_COUNT = 10_000  # Event counts are per log of this length.
Rng = np.random.Generator


class Instrument(NamedTuple):
    name: str
    unit: str
    low: float
    high: float


_PERIODS = (0.5, 1, 2, 5, 10, 15, 30, 60)  # Seconds.
_LEVEL = Instrument("level", "%", 0, 100)
_VALVE = Instrument("valve", "%", 0, 100)
_SENSORS = (
    Instrument("temperature", "°C", 0, 200),
    Instrument("temperature", "K", 500, 800),
    Instrument("pressure", "bar", 0, 16),
    Instrument("pressure", "kPa", 80, 130),
    Instrument("flow", "kg/h", 0, 20_000),
    Instrument("density", "kg/m3", 900, 1100),
    Instrument("impurity", "mol/mol", 0, 0.05),
    Instrument("moisture", "%", 0, 25),
)
_ACTUATORS = (
    _VALVE,
    _VALVE,
    _VALVE,
    Instrument("speed", "Hz", 20, 60),
    Instrument("steam", "kg/h", 0, 5000),
    Instrument("power", "kW", 0, 250),
    Instrument("damper", "1", 0, 1),
)
_FEED = Instrument("feed", "t/h", 0, 80)


def draw_log_uniform(rng: Rng, low: float, high: float) -> float:
    """Return a value whose logarithm is uniform."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _draw_item[T](rng: Rng, items: Sequence[T]) -> T:
    return items[int(rng.integers(len(items)))]


def _draw_sign(rng: Rng) -> int:
    return _draw_item(rng, (-1, 1))


def _draw_lags(rng: Rng, lag: float, order: int) -> tuple[float, ...]:
    return tuple(lag * np.cumprod([1, *rng.uniform(0.15, 0.8, order - 1)]))


def _draw_lag_channel(rng: Rng, gain: float, lag: float) -> Channel:
    dead_time = min(round(lag * draw_log_uniform(rng, 0.05, 0.8)), 30)
    return Channel(gain, dead_time, _draw_lags(rng, lag, int(rng.integers(1, 4))))


def _draw_single_channel(family: str, rng: Rng) -> Channel:
    gain = _draw_sign(rng) * draw_log_uniform(rng, 0.4, 2)
    lag = draw_log_uniform(rng, 5, 60)
    match family:
        case "dead-time":
            dead_time = round(draw_log_uniform(rng, 30, 150))
            lags = _draw_lags(rng, dead_time * rng.uniform(0.1, 0.7), int(rng.integers(1, 3)))
            return Channel(gain, dead_time, lags)
        case "integrating":
            lags = _draw_lags(rng, draw_log_uniform(rng, 1, 10), int(rng.integers(1, 3)))
            return Channel(gain / (5 * lag), int(rng.integers(11)), lags, is_integrating=True)
        case "inverse-response":
            lead = -lag * rng.uniform(0.3, 1.2)
            return Channel(gain, round(lag * rng.uniform(0, 0.3)), _draw_lags(rng, lag, 2), lead)
        case "underdamped":
            natural_time = draw_log_uniform(rng, 3, 20)
            lag = natural_time * np.exp(1j * np.arccos(rng.uniform(0.15, 0.6)))
            return Channel(gain, round(natural_time * rng.uniform(0, 1)), (lag, lag.conjugate()))
    return _draw_lag_channel(rng, gain, lag)


def _draw_interacting_channels(count: int, rng: Rng) -> list[list[Channel]]:
    """Return a square plant that interacts, and that diagonal PI control can stabilize."""
    while True:
        gains = rng.uniform(0.15, 0.9, (count, count)) * rng.choice([1, 1, -1], (count, count))
        np.fill_diagonal(gains, 1)
        relative_gains = np.diag(np.linalg.inv(gains))
        is_paired = relative_gains.min() > 0.5 and relative_gains.max() < 4
        if is_paired and np.abs(np.angle(np.linalg.eigvals(gains))).max() < np.pi / 4:
            break
    gains *= rng.uniform(0.4, 1.2, (count, 1)) * rng.choice([-1, 1], count)
    lag = draw_log_uniform(rng, 8, 40)
    return [
        [_draw_lag_channel(rng, gain, lag * draw_log_uniform(rng, 0.5, 2)) for gain in row]
        for row in gains
    ]


def compute_response_time(dynamics: Dynamics) -> float:
    """Return the longest dead time plus lags of any action's channel."""
    channels = dynamics.linearize()
    return max(
        x.dead_time + float(np.abs(x.lags).sum()) for row in channels for x in row[: len(channels)]
    )


def _draw_event_rate(rng: Rng, response_time: float) -> float:
    """Return a rate of 8 to 50 events per log, with fewer on a slow plant."""
    max_count = np.clip(LOG_ROW_COUNT / (5 * response_time), 12, 50)
    return draw_log_uniform(rng, 8, max_count) / LOG_ROW_COUNT


def _draw_load(rng: Rng, size: Values, response_time: float) -> RandomSignal:
    return RandomSignal(
        -size,
        size,
        _draw_event_rate(rng, response_time),
        drift_std=size * draw_log_uniform(rng, 0.1, 0.6),
        drift_time=max(response_time, 20) * draw_log_uniform(rng, 2, 20),
    )


def _draw_disturbance_channel(rng: Rng, channel: Channel) -> Channel:
    """Return a measured disturbance's path, which may be faster or slower than the action's."""
    return Channel(
        _draw_sign(rng) * abs(channel.gain) * rng.uniform(0.4, 1),
        round((channel.dead_time + 1) * rng.uniform(0.3, 2)),
        (float(np.abs(channel.lags).sum()) * draw_log_uniform(rng, 0.5, 2),),
        is_integrating=channel.is_integrating,
    )


def build_process(
    period: float,
    sensors: Sequence[Instrument],
    actuators: Sequence[Instrument],
    dynamics: Dynamics,
    conditions: Conditions,
    resting_point: Sequence[float],
) -> Process:
    """Return a process whose task has a placeholder reward.

    Args:
        period: In seconds.
        sensors: One for each loop, then one for each measured disturbance.
        actuators: One for each loop.
        dynamics: The dynamics.
        conditions: The operating conditions.
        resting_point: The value of each sensor and then each actuator, in plant units.
    """
    count = len(actuators)
    task = Task(
        reward="0",
        period=period,
        observations={
            x.name: Observation(unit=x.unit, min=x.low, max=x.high) for x in sensors[:count]
        },
        disturbances={x.name: Disturbance(unit=x.unit) for x in sensors[count:]},
        setpoints={f"{x.name}_sp": Setpoint(unit=x.unit) for x in sensors[:count]},
        actions={x.name: Action(unit=x.unit, min=x.low, max=x.high) for x in actuators},
    )
    ranges = np.array([(x.low, x.high) for x in sensors], float).T
    measurements, actions = np.split(np.array(resting_point, float), [len(sensors)])
    return Process(task, dynamics, conditions, ranges, measurements, actions)


def draw_linear_process(family: str, rng: Rng) -> Process:
    """Return a process of a single-loop linear family, or of 2x2, 3x3 or 4x4."""
    count = int(family[0]) if family[0].isdigit() else 1
    rows = (
        _draw_interacting_channels(count, rng)
        if count > 1
        else [[_draw_single_channel(family, rng)]]
    )
    gains = np.array([[x.gain for x in row] for row in rows])
    has_disturbance = rng.random() < 0.4
    if has_disturbance:
        rows = [[*row, _draw_disturbance_channel(rng, row[i])] for i, row in enumerate(rows)]
    dynamics = TransferMatrix(tuple(map(tuple, rows)))
    response_time = compute_response_time(dynamics)
    if rows[0][0].is_integrating:
        setpoint_size = np.array([rng.uniform(0.04, 0.12)])
        # A load that is uncorrected for 5 response times moves the level by this fraction.
        load_size = min(rng.uniform(0.02, 0.08) / (5 * response_time * abs(gains[0, 0])), 0.1)
    else:
        # The largest change of an action that any combination of setpoints needs.
        excursion = rng.uniform(0.04, 0.12) * np.sqrt(count)
        setpoint_size = np.abs(np.diag(gains))
        setpoint_size *= excursion / (np.abs(np.linalg.inv(gains)) @ setpoint_size).max()
        load_size = np.mean(setpoint_size / np.abs(np.diag(gains))) * draw_log_uniform(rng, 0.2, 1)
        load_size = min(load_size, 0.06)
    setpoint_rate = _draw_event_rate(rng, response_time) / count * (rng.random() > 0.15)
    noise_std = setpoint_size * draw_log_uniform(rng, 0.004, 0.04)
    conditions = Conditions(
        RandomSignal(-setpoint_size, setpoint_size, setpoint_rate),
        _draw_load(rng, load_size, response_time),
        np.r_[noise_std, [load_size * draw_log_uniform(rng, 0.005, 0.05)] * has_disturbance],
        _draw_load(rng, setpoint_size * 0.2 * (rng.random() < 0.25), response_time),
        _draw_load(rng, load_size * rng.uniform(0.7, 1.5), response_time),
    )
    sensors = [_LEVEL if family == "integrating" else _draw_item(rng, _SENSORS) for _ in rows]
    actuators = [_draw_item(rng, _ACTUATORS) for _ in rows]
    if count > 1:
        sensors, actuators = (
            [x._replace(name=f"{x.name}_{i}") for i, x in enumerate(group, 1)]
            for group in (sensors, actuators)
        )
    sensors += [_FEED] * has_disturbance
    rest = [x.low + (x.high - x.low) * rng.uniform(0.42, 0.58) for x in (*sensors, *actuators)]
    return build_process(_draw_item(rng, _PERIODS), sensors, actuators, dynamics, conditions, rest)


def _draw_nonlinear_conditions(
    rng: Rng, dynamics: Dynamics, low: float, high: float, load_size: float
) -> Conditions:
    response_time = compute_response_time(dynamics)
    return Conditions(
        RandomSignal(low, high, _draw_event_rate(rng, response_time)),
        _draw_load(rng, load_size, response_time),
        np.array([(high - low) / 2 * draw_log_uniform(rng, 0.003, 0.02)]),
    )


def draw_valve_process(rng: Rng) -> Process:
    """Return a lag behind an equal-percentage valve, whose gain varies 4 to 9 times."""
    rangeability, resting_opening = rng.uniform(30, 50), 0.6
    openings = np.linspace(-0.2, 1.2, 1401)  # Loads shift the effective opening past its limits.
    flows = rangeability ** (openings - 1) - rangeability ** (resting_opening - 1)
    curve = Curve(openings - resting_opening, flows)
    gain = _draw_sign(rng) * rng.uniform(0.6, 0.8)
    channel = _draw_lag_channel(rng, gain, draw_log_uniform(rng, 5, 40))
    dynamics = TransferMatrix(((channel,),), action_curve=curve)
    used_openings = rng.uniform(0.3, 0.4), rng.uniform(0.8, 0.86)
    low, high = sorted(gain * np.interp(used_openings, openings, flows))
    conditions = _draw_nonlinear_conditions(rng, dynamics, low, high, rng.uniform(0.01, 0.04))
    sensor = _draw_item(rng, _SENSORS)
    rest = sensor.low + (sensor.high - sensor.low) * (0.3 if gain > 0 else 0.7)
    return build_process(
        _draw_item(rng, _PERIODS), [sensor], [_VALVE], dynamics, conditions, [rest, 60]
    )


def compute_base_flow(ph: np.ndarray, buffer_flow: float) -> np.ndarray:
    """Return the base flow, in mL/s, that holds `ph` in the textbook neutralization process.

    The streams are 16.6 mL/s of 3 mM nitric acid, `buffer_flow` of 30 mM sodium bicarbonate, and
    3 mM sodium hydroxide with 0.05 mM bicarbonate. Carbonic acid has pK values 6.35 and 10.25.
    """
    water = 10 ** (ph - 14) - 10**-ph
    charge = (1 + 2 * 10 ** (ph - 10.25)) / (1 + 10 ** (6.35 - ph) + 10 ** (ph - 10.25))
    acid_excess = 16.6 * (3e-3 + water) + buffer_flow * (3e-2 * (charge - 1) + water)
    return acid_excess / (3.05e-3 - 5e-5 * charge - water)


def draw_ph_process(rng: Rng) -> Process:
    """Return a Wiener model of a neutralization tank: mixing and probe lags, then titration."""
    sensor, actuator = Instrument("ph", "pH", 0, 14), Instrument("base", "mL/s", 6, 24)
    buffer_flow, resting_ph = rng.uniform(0.45, 0.8), 7.0
    ph = np.linspace(2.7, 11.1, 841)
    flows = compute_base_flow(ph, buffer_flow)
    resting_flow = float(np.interp(resting_ph, ph, flows))
    curve = Curve((flows - resting_flow) / 18, (ph - resting_ph) / 14)
    period = _draw_item(rng, (3, 5, 10, 15))
    lags = rng.uniform(70, 150) / period, rng.uniform(5, 20) / period
    channel = Channel(1, round(rng.uniform(5, 40) / period), lags)
    dynamics = TransferMatrix(((channel,),), output_curve=curve)
    low, high = (np.array([rng.uniform(5.8, 6.3), rng.uniform(8.8, 9.5)]) - resting_ph) / 14
    conditions = _draw_nonlinear_conditions(rng, dynamics, low, high, rng.uniform(0.005, 0.025))
    return build_process(
        period, [sensor], [actuator], dynamics, conditions, [resting_ph, resting_flow]
    )


def draw_reactor_process(rng: Rng) -> Process:
    """Return the reactor, whose gain rises and whose damping falls with the concentration."""
    sensor = Instrument("concentration", "mol/L", *reactor.CONCENTRATION_RANGE)
    actuator = Instrument("coolant", "L/min", *reactor.COOLANT_RANGE)
    period, rest = _draw_item(rng, (3, 5, 6)), 0.085
    dynamics = reactor.Reactor(rest, period / 60, round(rng.uniform(0, 30) / period))
    low, high = (
        np.array([rng.uniform(0.055, 0.065), rng.uniform(0.11, 0.12)]) - rest
    ) / sensor.high
    conditions = _draw_nonlinear_conditions(rng, dynamics, low, high, rng.uniform(0.005, 0.02))
    resting_point = [rest, reactor.solve_steady_state(rest)[1]]
    return build_process(period, [sensor], [actuator], dynamics, conditions, resting_point)


def draw_servo_process(rng: Rng) -> Process:
    """Return a position servo that makes smooth point-to-point moves."""
    stroke, ramp_time = rng.uniform(0.15, 0.3), round(draw_log_uniform(rng, 60, 200))
    # The longest move takes this fraction of the action's range, whose half is full force.
    acceleration = 2 * stroke / ramp_time**2 / rng.uniform(0.08, 0.18)
    dynamics = Servo(
        acceleration,
        lag=draw_log_uniform(rng, 150, 800),
        friction=rng.uniform(0.01, 0.05),
        dead_time=int(rng.integers(3)),
    )
    conditions = Conditions(
        RandomSignal(-stroke, stroke, _draw_event_rate(rng, ramp_time), ramp_time=ramp_time),
        _draw_load(rng, rng.uniform(0.005, 0.04), ramp_time),
        np.array([acceleration * draw_log_uniform(rng, 0.002, 0.03)]),
    )
    sensor = _draw_item(
        rng, (Instrument("position", "mm", 0, 400), Instrument("position", "rad", -3.2, 3.2))
    )
    actuator = _draw_item(
        rng, (Instrument("drive", "V", -10, 10), Instrument("drive", "A", -25, 25))
    )
    period, rest = _draw_item(rng, (0.001, 0.002, 0.004)), [(sensor.low + sensor.high) / 2, 0]
    return build_process(period, [sensor], [actuator], dynamics, conditions, rest)
