"""Two published plants, under operating conditions that are reconstructed from a log of each."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.signal import fftconvolve

from leeway.data.task import Task
from leeway.plants.field.case import FieldCase, ManualOperation
from leeway.plants.field.dynamics import Channel, Servo, TransferMatrix
from leeway.plants.field.historian import Historian
from leeway.plants.field.pid import PidLoop
from leeway.plants.field.scenario import Conditions, RandomSignal
from leeway.plants.field.simulation import Process

# Wood and Berry's methanol column: the gain in wt% per lb/min, and the dead time and the time
# constant in minutes. The rows are the top and the bottom, and the columns reflux, steam and feed.
_COLUMN_MODEL = (
    ((12.8, 1, 16.7), (-18.9, 3, 21.0), (3.8, 8, 14.9)),
    ((6.6, 7, 10.9), (-19.4, 3, 14.4), (4.9, 3, 13.2)),
)
# The same for the unmeasured load, which ranges from -1 to 1. Fitted to the log's residuals.
_COLUMN_LOAD_MODEL = ((1.0, 5, 20.0), (0.8, 2, 16.0))
_COLUMN_TASK = {
    "reward": "-abs(top - top_sp) - abs(bottom - bottom_sp) - 10 * max(95.9 - top, 0)"
    " - abs(change(reflux)) - abs(change(steam))",
    "failure": "top < 94",
    "period": 60,
    "observations": {"top": {"unit": "wt%"}, "bottom": {"unit": "wt%"}},
    "disturbances": {"feed": {"unit": "lb/min"}},
    "setpoints": {"top_sp": {}, "bottom_sp": {}},
    "actions": {
        "reflux": {"min": 1.2, "max": 2.7, "max_step": 0.2, "unit": "lb/min"},
        "steam": {"min": 1.2, "max": 2.2, "max_step": 0.1, "unit": "lb/min"},
    },
}

# The EMPS benchmark's published model and controller (Janot, Gautier and Brunot 2019).
_EMPS_MASS = 95.1089  # kg
_EMPS_VISCOUS_FRICTION = 203.5034  # N s/m
_EMPS_COULOMB_FRICTION, _EMPS_OFFSET = 20.3935, -3.1648  # N
_EMPS_FORCE_CONSTANT = 35.15065  # N/V
_EMPS_POSITION_GAIN, _EMPS_VELOCITY_GAIN = 160.18, 243.45  # 1/s, and V s/m
_EMPS_PERIOD = 0.001  # s
_EMPS_RESOLUTION = 5e-8  # m, of the encoder.
# The outward half of the logged reference: the speed in m/s and the periods of each move.
_EMPS_MOVES = ((0.04212, 452), (0.08255, 884), (0.12467, 1332), (0.04212, 452))
_EMPS_ACCELERATION = 0.8424  # m/s², of the logged reference.
_EMPS_TASK = {
    "reward": "-abs(position - target)",
    "period": _EMPS_PERIOD,
    "observations": {"position": {"unit": "m"}},
    "setpoints": {"target": {"unit": "m"}},
    "actions": {"drive": {"min": -10, "max": 10, "unit": "V"}},
}


@dataclass(frozen=True, eq=False)
class _SharedLoad(RandomSignal):
    """One random signal, which reaches each output through its own channel."""

    channels: tuple[Channel, ...] = ()

    def sample_values(
        self, shape: tuple[int, int, int], rng: np.random.Generator, has_initial_step: bool
    ) -> np.ndarray:
        load = super().sample_values((*shape[:2], 1), rng, has_initial_step)
        steps = np.column_stack([x.compute_step_response(shape[0]) for x in self.channels])
        impulses = np.diff(steps, axis=0, prepend=np.zeros((2, len(self.channels))))
        return fftconvolve(load, impulses[:, None], axes=0)[: shape[0]]


@dataclass(frozen=True, eq=False)
class _PeriodicSignal(RandomSignal):
    """The same cycle, repeated, in every episode."""

    cycle: np.ndarray | float = 0

    def sample_values(
        self, shape: tuple[int, int, int], rng: np.random.Generator, has_initial_step: bool
    ) -> np.ndarray:
        return np.broadcast_to(np.resize(self.cycle, shape[0])[:, None, None], shape)


def build_column_case(seed: int) -> FieldCase:
    """Return the Wood-Berry column under PI control. `seed` selects only the random signals."""
    task = Task.model_validate(_COLUMN_TASK)
    ranges = np.array([(90.0, 0, 0), (100, 10, 5)])  # Of the top, bottom and feed sensors.
    span, feed_span = np.ptp(ranges, axis=0)[1:]
    input_spans = (*(task.high - task.low), feed_span)
    channels = tuple(
        tuple(
            Channel(gain * input_span / span, dead_time, (lag,))
            for (gain, dead_time, lag), input_span in zip(row, input_spans, strict=True)
        )
        for row in _COLUMN_MODEL
    )
    load_channels = tuple(Channel(k / span, delay, (lag,)) for k, delay, lag in _COLUMN_LOAD_MODEL)
    setpoint_size = np.array([0.35, 0.4]) / span
    conditions = Conditions(
        setpoints=RandomSignal(-setpoint_size, setpoint_size, 1 / 500, resolution=0.1 / span),
        input_loads=RandomSignal(),
        noise_std=np.array([0.02 / span, 0.02 / span, 0.003 / feed_span]),
        output_loads=_SharedLoad(-1, 1, 1 / 250, channels=load_channels),
        disturbances=RandomSignal(-0.2 / feed_span, 0.2 / feed_span, 1 / 100),
    )
    rest = np.array([96.25, 2, 2.45]), np.array([1.95, 1.71])
    return FieldCase(
        "column",
        seed,
        Process(task, TransferMatrix(channels), conditions, ranges, *rest),
        (  # Luyben's BLT settings, which the log's setpoint kicks and integral rates match.
            PidLoop("top", "top_sp", "reflux", 0.375, 8.29 * 60),
            PidLoop("bottom", "bottom_sp", "steam", -0.075, 23.6 * 60),
        ),
        episode_length=3000,
        historian=Historian(
            has_own_noise=True,
            resolutions=np.array([0.01, 0.01, 0.001, 0, 0, 1e-4, 1e-4]),
            deadbands=np.array([0.03, 0.03, 0.01, 0, 0, 0.003, 0.002]),
        ),
        manual_operation=ManualOperation(rate=3e-4, period_count=90),
    )


def _build_emps_cycle() -> np.ndarray:
    """Return one cycle of the reference, in meters: trapezoidal moves out, and the same back."""
    speeds = []
    for speed, period_count in _EMPS_MOVES:
        ramp = _EMPS_ACCELERATION * _EMPS_PERIOD * np.arange(period_count + 1)
        speeds.append(np.minimum(np.minimum(ramp, ramp[::-1]), speed)[:-1])
    outward = np.concatenate(speeds)
    return _EMPS_PERIOD * np.r_[outward, -outward].cumsum()


def build_emps_case(seed: int) -> FieldCase:
    """Return the EMPS positioning rig under its cascade law. `seed` selects only the noise."""
    task = Task.model_validate(_EMPS_TASK)
    ranges = np.array([[-0.5], [0.5]])  # A span of 1 m, so that fractions of it are meters.
    force_span = _EMPS_FORCE_CONSTANT * float(task.high[0] - task.low[0])
    dynamics = Servo(
        acceleration=force_span / _EMPS_MASS * _EMPS_PERIOD**2,
        lag=_EMPS_MASS / _EMPS_VISCOUS_FRICTION / _EMPS_PERIOD,
        friction=_EMPS_COULOMB_FRICTION / force_span,
    )
    cycle = _build_emps_cycle()
    conditions = Conditions(
        setpoints=_PeriodicSignal(cycle=cycle),
        input_loads=RandomSignal(offset=-_EMPS_OFFSET / force_span),
        noise_std=np.array([_EMPS_RESOLUTION / np.sqrt(12)]),
    )
    loop = PidLoop("position", "target", "drive", _EMPS_VELOCITY_GAIN * _EMPS_POSITION_GAIN, None)
    # The rig averages two differences for its velocity. This filter has the same mean delay.
    loop = replace(loop, derivative_time=1 / _EMPS_POSITION_GAIN, filter_time=_EMPS_PERIOD / 2)
    process = Process(task, dynamics, conditions, ranges, np.zeros(1), np.zeros(1))
    return FieldCase("emps", seed, process, (loop,), episode_length=len(cycle) // 2)
