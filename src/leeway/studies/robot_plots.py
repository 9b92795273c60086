"""Side views of each robot and its simulator variants, in the rest pose."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Polygon

from leeway.plants.registry import require_mujoco
from leeway.plants.robots import ROBOTS


def plot_robots(names: Sequence[str]) -> Figure | None:
    """Draw one column per robot, and highlight the limbs that each simulator variant changes."""
    if not names:
        return None
    require_mujoco()
    from leeway.plants import mujoco_backend  # MuJoCo is an optional dependency.

    figure = Figure((3.4 * len(names), 7), layout="constrained")
    panels = figure.subplots(3, len(names), squeeze=False)
    for column, name in zip(panels.T, names, strict=True):
        robot = ROBOTS[name]
        variants = {"": {}, **robot.simulator_radii}
        for axes, (variant, radii) in zip(column, variants.items(), strict=True):
            capsules = mujoco_backend.compute_capsules(robot, radii)
            for limb, (start, end, radius) in capsules.items():
                color = "C1" if limb in radii else "C0"
                outline = _compute_capsule_outline(start, end, radius)
                axes.add_patch(Polygon(outline, facecolor=color, edgecolor="white", alpha=0.7))
            axes.set(title=f"{name}:{variant}".rstrip(":"), aspect="equal")
            axes.set(xlim=(-1, 1), ylim=(-0.1, 1.6))
            axes.set_axis_off()
    return figure


def _compute_capsule_outline(start: complex, end: complex, radius: float) -> np.ndarray:
    """Return the outline [vertices, 2] of a capsule whose ends are given as x + iz."""
    cap = radius * np.exp(1j * (np.angle(end - start) + np.linspace(-np.pi / 2, np.pi / 2)))
    outline = np.concatenate([end + cap, start - cap])
    return np.column_stack([outline.real, outline.imag])
