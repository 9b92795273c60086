"""A heated building under a thermostat, with a staged heat pump, a tariff and a comfort band.

The air and the furniture exchange heat with the outdoors and with the structure: two thermal
capacitances. Heat is in units of one stage's output. The bounds of the distributions are design
choices, which `docs/reference/field.md` lists.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, override

import numpy as np

from leeway.data.task import Task
from leeway.data.window import Window
from leeway.plants.base import Policy
from leeway.plants.field.case import FieldCase
from leeway.plants.field.dynamics import Channel, TransferMatrix
from leeway.plants.field.historian import Historian
from leeway.plants.field.scenario import Conditions, RandomSignal, Scenario
from leeway.plants.field.simulation import Process

PERIODS_PER_HOUR, PREVIEW, DWELL_PERIODS = 4, 48, 2
DAY_HOURS = 7, 22  # In which the higher of the two lower limits applies.
DAY_LIMIT, NIGHT_LIMIT, UPPER_LIMIT = 20, 17, 24  # °C
_DAY_SETPOINT, _NIGHT_SETPOINT, _WARMUP_HOURS = 21.5, 20, 2  # °C, °C and hours.
_STAGE_THRESHOLDS, _HYSTERESIS = np.array([0.0, 0.6]), 0.3  # K below the setpoint, and ±K.
_STAGE_KILOWATTS = 3
_RESTING_TEMPERATURE, _RESTING_STAGE = 21, 1
_SENSOR_RANGES = np.array([(0.0, -40, 0, 0), (40, 40, 2, 24)])  # In the order of the signals.
_EPISODE_DAYS = 9
_FORECAST_ERROR, _FORECAST_ERROR_HOURS = 1.5, 12  # K at the longest lead, and its correlation time.


class Building(NamedTuple):
    """The physics. Capacitances are in stage hours per K, and conductances in stages per K."""

    air_capacitance: float
    mass_capacitance: float
    loss_conductance: float  # From the air to the outdoors.
    mass_conductance: float  # From the air to the structure.

    def build_channel(self, gain: float) -> Channel:
        """Return the air temperature's response to heat, scaled to the steady-state `gain`."""
        air, mass, loss, coupling = self
        rates = np.array([[loss + coupling, -coupling], [-coupling, coupling]]) / [[air], [mass]]
        lags = PERIODS_PER_HOUR / np.linalg.eigvals(rates).real
        return Channel(gain, 0, tuple(lags), PERIODS_PER_HOUR * mass / coupling)


class Tariff(NamedTuple):
    """Prices per kWh. Each day's peak starts within `peak_jitter` hours of `peak_start`."""

    base_price: float
    peak_price: float
    peak_start: int
    peak_hours: int
    peak_jitter: int


@dataclass(frozen=True, eq=False, kw_only=True)
class _Climate(Conditions):
    """Daily cycles of the weather, the price, the setpoint and the unmeasured heat gains."""

    tariff: Tariff
    mean_outdoor_offset: float  # K from the resting point.
    daily_amplitude: float  # K
    solar_gain: float  # Stages, at noon on an average day.

    @override
    def sample_scenario(
        self,
        period_count: int,
        episode_count: int,
        loop_count: int,
        rng: np.random.Generator,
        has_initial_step: bool = False,
    ) -> Scenario:
        shape, tariff = (period_count + 1, episode_count, 1), self.tariff
        days, hours = np.divmod(np.arange(shape[0]) / PERIODS_PER_HOUR, 24)
        days, hours = days.astype(int), np.broadcast_to(hours[:, None, None], shape)
        daily_shape = days[-1] + 1, episode_count, 1
        outdoor = self.disturbances.sample_values(shape, rng, False) + self.mean_outdoor_offset
        outdoor += self.daily_amplitude * np.cos(2 * np.pi * (hours - 15) / 24)
        jitter = rng.integers(-tariff.peak_jitter, tariff.peak_jitter + 1, daily_shape)[days]
        is_peak = (hours - tariff.peak_start - jitter) % 24 < tariff.peak_hours
        price = np.where(is_peak, tariff.peak_price, tariff.base_price)
        sun = np.maximum(np.cos(2 * np.pi * (hours - 12) / 24) - 0.4, 0) / 0.6
        gains = self.solar_gain * rng.uniform(0, 2, daily_shape)[days] * sun
        gains += self.input_loads.sample_values(shape, rng, False)
        is_day = (hours >= DAY_HOURS[0] - _WARMUP_HOURS) & (hours < DAY_HOURS[1])
        setpoints = np.where(is_day, _DAY_SETPOINT, _NIGHT_SETPOINT) - _RESTING_TEMPERATURE
        errors = RandomSignal(
            drift_std=_FORECAST_ERROR, drift_time=_FORECAST_ERROR_HOURS * PERIODS_PER_HOUR
        ).sample_values(shape, rng, False)
        spans = np.ptp(_SENSOR_RANGES, axis=0)
        return Scenario(
            setpoints / spans[0],
            gains / 2,  # The stage's range.
            np.zeros(shape),
            np.concatenate([outdoor, price, hours], axis=2) / spans[1:],
            self.noise_std * rng.standard_normal((*shape[:2], len(spans))),
            forecast_errors=errors * [0, 1, 0, 0, 0],
        )


def switch_stages(window: Window, setpoint: np.ndarray) -> np.ndarray:
    """Return [batch, 1], the thermostat's stage for `setpoint`, [batch]. It keeps the dwell."""
    stage = window.applied[:, -1]
    error = (setpoint - window.readings[:, -1, 0])[:, None]
    is_on = stage > np.arange(len(_STAGE_THRESHOLDS))
    demand = (error > _STAGE_THRESHOLDS + np.where(is_on, -_HYSTERESIS, _HYSTERESIS)).sum(axis=1)
    is_resting = (window.applied[:, -DWELL_PERIODS:] != stage[:, None]).any(axis=1)
    return np.where(is_resting, stage, demand[:, None])


@dataclass(frozen=True, eq=False)
class BuildingCase(FieldCase):
    """A case whose logging controller is a two-stage thermostat with a night setback."""

    @cached_property
    @override
    def pid_policy(self) -> Policy:
        return lambda window, rng: switch_stages(window, window.readings[:, -1, -1])


def build_building_case(seed: int) -> FieldCase:
    """Return a building, its tariff and its climate, all drawn from `seed`."""
    rng = np.random.default_rng([seed, *b"building"])
    loss = 1 / rng.uniform(20, 26)
    coupling = loss * rng.uniform(2.5, 4)
    building = Building(rng.uniform(0.6, 0.9), coupling * rng.uniform(10, 20), loss, coupling)
    peak_price = round(0.1 * rng.uniform(4, 6), 2)
    tariff = Tariff(0.1, peak_price, int(rng.integers(15, 18)), int(rng.integers(4, 6)), 1)
    spans, no_effect = np.ptp(_SENSOR_RANGES, axis=0), Channel(0, 0, (1,))
    channels = (
        building.build_channel(2 / loss / spans[0]),
        building.build_channel(spans[1] / spans[0]),
        no_effect,
        no_effect,
    )
    mean_stage = rng.uniform(0.65, 0.85)  # That holds the resting temperature with no heat gains.
    climate = _Climate(
        setpoints=RandomSignal(),
        input_loads=RandomSignal(drift_std=rng.uniform(0.03, 0.08), drift_time=12),
        noise_std=np.array([rng.uniform(0.02, 0.06), 0.1, 0, 0]) / spans,
        disturbances=RandomSignal(drift_std=3, drift_time=48 * PERIODS_PER_HOUR),
        tariff=tariff,
        mean_outdoor_offset=(_RESTING_STAGE - mean_stage) / loss,
        daily_amplitude=rng.uniform(2, 4),
        solar_gain=rng.uniform(0.05, 0.2),
    )
    lower_limit = f"where({DAY_HOURS[0]} <= hour < {DAY_HOURS[1]}, {DAY_LIMIT}, {NIGHT_LIMIT})"
    task = Task.model_validate(
        {
            "reward": f"-{_STAGE_KILOWATTS / PERIODS_PER_HOUR} * price * stage",
            "period": 3600 / PERIODS_PER_HOUR,
            "observations": {"temperature": {"unit": "°C"}},
            "disturbances": {
                "outdoor": {"unit": "°C", "preview": PREVIEW},
                "price": {"unit": "1/kWh", "preview": PREVIEW},
                "hour": {"clock": "day"},
            },
            "setpoints": {"temperature_sp": {"unit": "°C"}},
            "actions": {
                "stage": {"values": [0, 1, 2], "min_dwell": DWELL_PERIODS * 3600 / PERIODS_PER_HOUR}
            },
            "constraints": {
                "comfort": {
                    "rule": f"{lower_limit} <= temperature <= {UPPER_LIMIT}",
                    "max_violation_rate": 0.02,
                }
            },
        }
    )
    rest = np.array([_RESTING_TEMPERATURE, _RESTING_TEMPERATURE - _RESTING_STAGE / loss, 0, 0])
    resting_actions = np.array([float(_RESTING_STAGE)])
    process = Process(
        task, TransferMatrix((channels,)), climate, _SENSOR_RANGES, rest, resting_actions
    )
    historian = Historian(bool(rng.random() < 0.5), np.array([0.1, 0.1, 0, 0, 0, 0]))
    return BuildingCase(
        "building",
        seed,
        process,
        (),
        _EPISODE_DAYS * 24 * PERIODS_PER_HOUR,
        historian if rng.random() < 0.75 else Historian(),
        description=building._asdict() | tariff._asdict(),
    )
