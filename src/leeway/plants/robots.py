"""Robot specifications: rewards, HYDRO's source simulators and RFQI's perturbation sweeps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np

from leeway.data.window import Window
from leeway.plants.base import Policy, ReferenceReturns, make_grid
from leeway.plants.sweeps import Sweep

RANDOM_ACTION = "random-action"


@dataclass(frozen=True)
class ModelSweep(Sweep):
    perturb: Callable[[Any, float], None]  # Edits a compiled MuJoCo model in place.
    allows_extrapolation: ClassVar[bool] = True


@dataclass(frozen=True)
class Robot:
    xml_file: str  # A file in Gymnasium's asset directory.
    substeps: int  # Physics steps per period.
    alive_bonus: float
    control_cost: float
    max_velocity: float  # Observed velocities are clipped to this magnitude.
    reset_noise: float
    has_gaussian_reset_velocity: bool
    simulator_radii: Mapping[str, Mapping[str, float]]  # Capsule radii by variant and geom.
    sweeps: Mapping[str, Sweep]
    unobserved_position_count: int = 1  # Leading coordinates, which hold the global position.
    is_in_d4rl: bool = True  # Whether to use MuJoCo 2.1's physics, as D4RL did.
    policies: Mapping[str, Policy] = field(default_factory=dict)
    reference_returns: ReferenceReturns | None = None  # From D4RL's `infos.py`.


def _make_gravity_sweep(values: tuple[float, ...]) -> Sweep:
    def perturb(model: Any, value: float) -> None:
        model.opt.gravity[2] *= 1 + value

    return ModelSweep("relative change of gravity", values, perturb)


def _make_scaling_sweep(
    attribute: str, description: str, joints: slice, values: tuple[float, ...]
) -> Sweep:
    def perturb(model: Any, value: float) -> None:
        getattr(model, attribute)[joints] *= 1 + value

    return ModelSweep(f"relative change of {description}", values, perturb)


def _make_stiffness_sweep(joints: list[int], rest_angle: float, values: tuple[float, ...]) -> Sweep:
    def perturb(model: Any, value: float) -> None:
        model.jnt_stiffness[joints] = value
        model.qpos_spring[joints] = rest_angle

    return ModelSweep("joint stiffness, N m/rad", values, perturb)


def _make_control_range_sweep(actuators: slice, values: tuple[float, ...]) -> Sweep:
    def perturb(model: Any, value: float) -> None:
        model.actuator_ctrlrange[actuators] = (-value, value)

    return ModelSweep("remaining fraction of the actuator range", values, perturb)


def _make_friction_sweep() -> Sweep:
    def perturb(model: Any, value: float) -> None:
        model.dof_frictionloss[_ACTUATED_JOINTS] = value

    return ModelSweep("dry friction in the joints, N m", make_grid(0, 1, 4), perturb)


def _make_payload_sweep(values: tuple[float, ...]) -> Sweep:
    def perturb(model: Any, value: float) -> None:
        model.body_mass[_TORSO_INDEX] += value

    return ModelSweep("mass added to the torso, kg", values, perturb)


def _make_incline_sweep(values: tuple[float, ...]) -> Sweep:
    def perturb(model: Any, value: float) -> None:
        angle = np.radians(value)
        model.opt.gravity[:] = model.opt.gravity[2] * np.array([np.sin(angle), 0, np.cos(angle)])

    return ModelSweep("uphill slope, degrees", values, perturb)


def _make_random_action_sweep(values: tuple[float, ...]) -> Sweep:
    return Sweep("probability of a random action", values)


def _compute_swimmer_expert_action(window: Window, rng: np.random.Generator | None) -> np.ndarray:
    return np.clip(np.matvec(_SWIMMER_GAINS, window.readings[:, -1]), -1, 1)


# Fitted by augmented random search (Mania et al. 2018): 60 iterations of 8 directions, with an
# exploration standard deviation and a step size of 0.1.
_SWIMMER_GAINS = np.array(
    [
        [0.51, 0.06, -0.55, 0.06, 0.6, 0.13, 0.36, -0.31],
        [0.09, 0.47, -0.52, 0.15, -0.28, -1.1, 0.31, 0.25],
    ]
)

_TORSO_INDEX = 1  # Body 0 is the world.
_ACTUATED_JOINTS = slice(3, None)  # Joints 0 to 2 are the torso's root joints.
# Radians, as in RFQI. It is outside the joint range, so the spring torque never changes sign.
_HOPPER_REST_ANGLE = 2.0

# Parameters that Hopper and Walker2d share.
_make_upright_robot = partial(
    Robot,
    substeps=4,
    alive_bonus=1,
    control_cost=1e-3,
    max_velocity=10,
    reset_noise=5e-3,
    has_gaussian_reset_velocity=False,
)
_UPRIGHT_SWEEPS = {
    "ctrlrange": _make_control_range_sweep(slice(None), make_grid(0.85, 0.025, 1)),
    "damping": _make_scaling_sweep(
        "dof_damping", "joint damping", _ACTUATED_JOINTS, make_grid(0, 0.1, 1)
    ),
    "friction-loss": _make_friction_sweep(),
    "payload": _make_payload_sweep(make_grid(-2, 1, 5)),
    "incline": _make_incline_sweep(make_grid(-4, 1, 4)),
    RANDOM_ACTION: _make_random_action_sweep(make_grid(0, 0.05, 0.4)),
}

ROBOTS = {
    "hopper": _make_upright_robot(
        xml_file="hopper.xml",
        reference_returns=ReferenceReturns(-20.272305, 3234.3),
        simulator_radii={
            "single": {"foot_geom": 0.12},
            "multi": {"leg_geom": 0.02, "foot_geom": 0.12},
        },
        sweeps={
            "gravity": _make_gravity_sweep(make_grid(-0.5, 0.05, -0.05)),
            "thigh-stiffness": _make_stiffness_sweep(
                [3], _HOPPER_REST_ANGLE, make_grid(0, 2.5, 30)
            ),
            "leg-stiffness": _make_stiffness_sweep([4], _HOPPER_REST_ANGLE, make_grid(0, 5, 55)),
            "foot-stiffness": _make_stiffness_sweep(
                [5], _HOPPER_REST_ANGLE, make_grid(0, 2.5, 22.5)
            ),
            **_UPRIGHT_SWEEPS,
        },
    ),
    "walker2d": _make_upright_robot(
        xml_file="walker2d.xml",
        reference_returns=ReferenceReturns(1.629008, 4592.3),
        simulator_radii={
            "single": {"thigh_geom": 0.025, "thigh_left_geom": 0.025},
            "multi": {"thigh_left_geom": 0.075, "leg_left_geom": 0.06, "foot_left_geom": 0.09},
        },
        sweeps={
            "gravity": _make_gravity_sweep(make_grid(0, 0.025, 0.15)),
            "weak-gravity": _make_gravity_sweep(make_grid(-0.5, 0.05, -0.05)),
            "foot-stiffness": _make_stiffness_sweep([5, 8], 0, make_grid(0, 5, 45)),
            **_UPRIGHT_SWEEPS,
        },
    ),
    "halfcheetah": Robot(
        xml_file="half_cheetah.xml",
        reference_returns=ReferenceReturns(-280.178953, 12135.0),
        substeps=5,
        alive_bonus=0,
        control_cost=0.1,
        max_velocity=float("inf"),
        reset_noise=0.1,
        has_gaussian_reset_velocity=True,
        simulator_radii={
            "single": {"bfoot": 0.023, "ffoot": 0.023},
            "multi": {"fthigh": 0.08, "fshin": 0.08, "ffoot": 0.08},
        },
        sweeps={
            "gravity": _make_gravity_sweep(make_grid(-0.99, 0.1, -0.09)),
            "back-stiffness": _make_scaling_sweep(
                "jnt_stiffness", "joint stiffness", slice(3, 6), make_grid(0, 0.05, 0.75)
            ),
            "front-stiffness": _make_scaling_sweep(
                "jnt_stiffness", "joint stiffness", slice(6, 9), make_grid(0, 0.05, 0.75)
            ),
            "back-ctrlrange": _make_control_range_sweep(slice(0, 3), make_grid(0.3, 0.1, 1)),
            "front-ctrlrange": _make_control_range_sweep(slice(3, 6), make_grid(0.3, 0.1, 1)),
            "damping": _make_scaling_sweep(
                "dof_damping", "joint damping", _ACTUATED_JOINTS, make_grid(-0.5, 0.05, 0.5)
            ),
            "friction-loss": _make_friction_sweep(),
            RANDOM_ACTION: _make_random_action_sweep(make_grid(0, 0.1, 1)),
        },
    ),
    "swimmer": Robot(
        xml_file="swimmer.xml",
        substeps=4,
        alive_bonus=0,
        control_cost=1e-4,
        max_velocity=float("inf"),
        reset_noise=0.1,
        has_gaussian_reset_velocity=False,
        simulator_radii={},
        sweeps={RANDOM_ACTION: _make_random_action_sweep(make_grid(0, 0.1, 1))},
        unobserved_position_count=2,
        is_in_d4rl=False,
        policies={"expert": _compute_swimmer_expert_action},
    ),
}
