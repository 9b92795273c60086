import re
from xml.etree import ElementTree

import numpy as np
import pytest

from leeway.reporting.svg import Mark, Panel, render_figure


def render_line(x, y):
    """Return the line's path commands as (command, x, y), and the positions of the y ticks."""
    svg = ElementTree.fromstring(render_figure([Panel([Mark("line", x, y, "red")])], 90))
    path = svg.find("{*}path[@stroke='red']").get("d")
    ticks = {
        float(text.text.replace("−", "-")): float(text.get("y"))
        for text in svg.findall("{*}text[@text-anchor='end']")
    }
    return [(c, float(x), float(y)) for c, x, y in re.findall(r"([ML])(\S+) ([\d.]+)", path)], ticks


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (96.001, 96.003), (2e-9, 7e-9), (-3e12, -1e12)])
def test_points_agree_with_the_tick_labels(low, high):
    points, ticks = render_line([0, 1], [low, high])
    assert len(ticks) >= 2
    (_, _, low_pixel), (_, _, high_pixel) = points
    assert high_pixel < low_pixel
    for value, pixel in ticks.items():
        expected = low_pixel + (value - low) / (high - low) * (high_pixel - low_pixel)
        assert pixel == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize("value", [0, -50, 1e-7])
def test_constant_signal_is_drawn_at_its_tick(value):
    points, ticks = render_line([0, 1], [value, value])
    assert [y for _, _, y in points] == [ticks[value]] * 2


def test_nan_interrupts_a_line():
    points, _ = render_line(range(5), [1, 2, np.nan, 3, 4])
    assert [command for command, _, _ in points] == ["M", "L", "M", "L"]
