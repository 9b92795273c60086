"""Draws a grid of line charts as SVG, in a few milliseconds where Matplotlib takes seconds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from numpy.typing import ArrayLike

BLACK, BLUE, ORANGE, GRAY = "#222222", "#0b62a4", "#d1600a", "#888888"
EDGES = (-np.inf, np.inf)  # The coordinates of a line across a whole panel.
# Lengths are in pixels.
THIN_LINE = 1
_WIDTH, _NARROW_WIDTH = 832, 370
_MAX_NARROW_HEIGHT = 160  # Of a plot area.
_FONT_SIZE, _CHARACTER_WIDTH, _LINE_HEIGHT = 12, 7, 20
_TICK_LENGTH, _MARKER_RADIUS, _LEGEND_SAMPLE_WIDTH = 4, 3.5, 24
_X_TICK_SPACING, _Y_TICK_SPACING = 60, 18  # The minimum distances between ticks.
_MIN_X_TICK_COUNT = 2.8  # A narrow panel then has a tick besides 0.
_AXIS_MARGIN = 0.05  # Of the data's range, at each end of an axis.


@dataclass(frozen=True)
class Mark:
    """One shape in data coordinates. NaN interrupts a line, and infinity is the panel's edge."""

    kind: Literal["line", "dashed", "area", "dots", "crosses", "text"]
    x: ArrayLike
    y: ArrayLike
    color: str = BLACK
    label: str = ""  # The legend entry, or the content of a "text" mark.
    line_width: float = 1.6


@dataclass(frozen=True)
class Panel:
    marks: Sequence[Mark]
    title: str = ""
    x_label: str = ""
    y_format: str = ".10g"  # The format specification of the tick labels.


class _Axis:
    """A linear scale that contains the finite values of `arrays`, with ticks at round numbers."""

    def __init__(self, arrays: Sequence[ArrayLike], max_tick_count: float) -> None:
        values = np.concatenate([np.ravel(array) for array in arrays], dtype=float)
        values = values[np.isfinite(values)]
        low, high = (values.min(), values.max()) if len(values) else (0, 0)
        margin = _AXIS_MARGIN * (high - low if high - low > 1e-9 * abs(high) else abs(high) or 1)
        self._low, self._high = low - margin, high + margin
        min_step = (self._high - self._low) / max_tick_count
        magnitude = 10.0 ** math.floor(math.log10(min_step))
        step = next(k * magnitude for k in (1, 2, 5, 10, 20) if k * magnitude >= min_step)
        multiples = range(math.ceil(self._low / step), math.floor(self._high / step) + 1)
        self.ticks = [multiple * step for multiple in multiples]

    def scale_values(self, values: ArrayLike, start: float, stop: float) -> np.ndarray:
        return np.interp(np.ravel(values), (self._low, self._high), (start, stop))


class Chart(NamedTuple):
    """Two SVG documents of one figure."""

    wide: bytes
    narrow: bytes  # For a phone, on which the text of the wide one would be too small.


def render_chart(panels: Sequence[Panel], panel_height: int, column_count: int = 1) -> Chart:
    """Render `panels` at both widths. See `render_figure` for the arguments."""
    narrow_height, narrow_count = min(panel_height, _MAX_NARROW_HEIGHT), 1 + (column_count > 2)
    # There is room for an axis label only below the last row.
    narrow_panels = [replace(x, x_label="") for x in panels[:-narrow_count]]
    narrow_panels += panels[-narrow_count:]
    return Chart(
        render_figure(panels, panel_height, column_count),
        render_figure(narrow_panels, narrow_height, narrow_count, _NARROW_WIDTH),
    )


def render_figure(
    panels: Sequence[Panel], panel_height: int, column_count: int = 1, width: int = _WIDTH
) -> bytes:
    """Return an SVG document of `panels`, row by row, under one legend.

    Args:
        panels: The charts.
        panel_height: The height of each plot area in pixels, without its title and labels.
        column_count: The number of panels in a row.
        width: Of the document, in pixels.
    """
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif"})
    top = _draw_legend(svg, [mark for panel in panels for mark in panel.marks], width)
    y_axes = [_Axis([m.y for m in x.marks], panel_height / _Y_TICK_SPACING) for x in panels]
    label_lengths = [
        len(format(tick, panel.y_format))
        for panel, axis in zip(panels, y_axes, strict=True)
        for tick in axis.ticks
    ]
    label_width = _CHARACTER_WIDTH * (max(label_lengths, default=0) + 2)
    column_width, row_height = width / column_count, panel_height + 2.5 * _LINE_HEIGHT
    for index, (panel, y_axis) in enumerate(zip(panels, y_axes, strict=True)):
        row, column = divmod(index, column_count)
        x_range = column * column_width + label_width, (column + 1) * column_width - _LINE_HEIGHT
        bottom = top + row * row_height + _LINE_HEIGHT + panel_height
        _draw_panel(svg, panel, y_axis, x_range, (bottom, bottom - panel_height))
    height = top + math.ceil(len(panels) / column_count) * row_height + _LINE_HEIGHT
    svg.attrib |= {"width": f"{width}", "height": f"{height}", "font-size": f"{_FONT_SIZE}"}
    svg.set("viewBox", f"0 0 {width} {height}")
    return tostring(svg, "utf-8")


def _draw_panel(
    svg: Element,
    panel: Panel,
    y_axis: _Axis,
    x_range: tuple[float, float],
    y_range: tuple[float, float],
) -> None:
    (left, right), (bottom, top) = x_range, y_range
    x_axis = _Axis(
        [mark.x for mark in panel.marks], max((right - left) / _X_TICK_SPACING, _MIN_X_TICK_COUNT)
    )
    for mark in panel.marks:
        pixels = x_axis.scale_values(mark.x, *x_range), y_axis.scale_values(mark.y, *y_range)
        _draw_mark(svg, mark, *pixels)
    frame = f"M{left:.1f} {top}V{bottom}H{right:.1f}"
    for tick, x in zip(x_axis.ticks, x_axis.scale_values(x_axis.ticks, *x_range), strict=True):
        frame += f"M{x:.1f} {bottom}v{_TICK_LENGTH}"
        _draw_text(svg, f"{tick:.10g}".replace("-", "−"), x, bottom + _FONT_SIZE, "middle")
    for tick, y in zip(y_axis.ticks, y_axis.scale_values(y_axis.ticks, *y_range), strict=True):
        frame += f"M{left:.1f} {y:.1f}h-{_TICK_LENGTH}"
        label = format(tick, panel.y_format).replace("-", "−")
        _draw_text(svg, label, left - _CHARACTER_WIDTH, y, "end")
    SubElement(svg, "path", d=frame, fill="none", stroke=BLACK)
    title_left = min(left, right + _LINE_HEIGHT - _CHARACTER_WIDTH * len(panel.title))
    _draw_text(svg, panel.title, max(title_left, 0), top - _LINE_HEIGHT / 2)
    _draw_text(svg, panel.x_label, (left + right) / 2, bottom + _FONT_SIZE + _LINE_HEIGHT, "middle")


def _draw_legend(svg: Element, marks: Sequence[Mark], width: int) -> float:
    """Draw one entry for each distinct label, and return the legend's height."""
    entries = {mark.label: mark for mark in marks if mark.label and mark.kind != "text"}
    x, y = 0, _LINE_HEIGHT / 2
    for label, mark in entries.items():
        entry_width = _LEGEND_SAMPLE_WIDTH + _CHARACTER_WIDTH * (len(label) + 4)
        if x and x + entry_width > width:
            x, y = 0, y + _LINE_HEIGHT
        half_height = _FONT_SIZE / 2 * (mark.kind == "area")
        corner_count = 4 if mark.kind == "area" else 2
        sample_x = x + _LEGEND_SAMPLE_WIDTH * np.array([0, 1, 1, 0])[:corner_count]
        _draw_mark(svg, mark, sample_x, y + half_height * np.array([1, 1, -1, -1])[:corner_count])
        _draw_text(svg, label, x + _LEGEND_SAMPLE_WIDTH + _CHARACTER_WIDTH, y)
        x += entry_width
    return y + _LINE_HEIGHT if entries else 0


def _draw_mark(svg: Element, mark: Mark, x: np.ndarray, y: np.ndarray) -> None:
    """Draw `mark` at the pixel coordinates `x` and `y`, each of shape [points]."""
    if mark.kind == "text":
        _draw_text(svg, mark.label, x[0] + _CHARACTER_WIDTH, y[0] - _CHARACTER_WIDTH)
        return
    is_drawn = ~np.isnan(x + y)
    is_joined = np.append(False, is_drawn[:-1]) & (mark.kind not in ("dots", "crosses"))
    r = _MARKER_RADIUS
    # A round cap turns a segment of length 0 into a dot.
    marker = {"dots": "h0", "crosses": f"m-{r} -{r}l{2 * r} {2 * r}m0 -{2 * r}l-{2 * r} {2 * r}"}
    path = "".join(
        f"{'ML'[int(is_joined[i])]}{x[i]:.1f} {y[i]:.1f}{marker.get(mark.kind, '')}"
        for i in np.flatnonzero(is_drawn)
    )
    stroke = {"fill": "none", "stroke": mark.color, "stroke-linejoin": "round"}
    stroke["stroke-width"] = f"{mark.line_width}"
    styles: dict[str, Any] = {
        "area": {"fill": mark.color, "opacity": "0.15"},
        "dashed": stroke | {"stroke-dasharray": "6 3"},
        "dots": stroke | {"stroke-width": f"{2 * r}", "stroke-linecap": "round"},
        "crosses": stroke | {"stroke-width": f"{r}"},
    }
    SubElement(svg, "path", styles.get(mark.kind, stroke), d=path)


def _draw_text(svg: Element, text: str, x: float, y: float, anchor: str = "start") -> None:
    """Draw `text`, vertically centered on `y`."""
    position = {"x": f"{x:.1f}", "y": f"{y:.1f}", "dy": "0.35em", "text-anchor": anchor}
    SubElement(svg, "text", position, fill=BLACK).text = text
