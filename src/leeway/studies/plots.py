"""A study's plots. Bands are 95% bootstrap confidence intervals over the training seeds.

Each public function returns None if the study has no results of its kind.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from leeway.plants.registry import find_sweep
from leeway.studies.aggregation import StudyResults, stack_search_metrics
from leeway.studies.searches import METRIC_NAMES, normalize_metrics
from leeway.studies.statistics import (
    bootstrap_means,
    compute_confidence_interval,
    compute_standard_error,
)

_MAX_PANELS = 60  # Per figure. Further panels are omitted.
STYLE: dict = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.formatter.useoffset": False,
    "font.size": 9,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "text.parse_math": False,  # A unit such as $/h must not start a formula.
    "text.usetex": False,
}


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str


class Series(NamedTuple):
    panel: Panel
    label: str
    x_values: Sequence[Any]
    y_values: np.ndarray  # [seeds, x_values]


def plot_returns(study: StudyResults) -> Figure | None:
    """Plot the return along each sweep, and along an entry's only varied setting."""
    return _plot_series([*_build_setting_series(study), *_build_sweep_series(study)])[0]


def plot_training_metrics(study: StudyResults) -> Figure | None:
    """Plot each requested column of `metrics.csv` against the update count."""
    series = []
    for (dataset, label), results in study.seed_results.items():
        for name in results[0].metrics:
            curves = [result.metrics[name] for result in results]
            series.append(_build_update_series(Panel(dataset, "update", name), label, curves))
    return _plot_series(series)[0]


def plot_learning_curves(study: StudyResults) -> Figure | None:
    """Plot the nominal return of each snapshot against its update count."""
    series = []
    for (dataset, label), results in study.seed_results.items():
        if curves := [result.selection.curve for result in results if result.selection]:
            series.append(_build_update_series(Panel(dataset, "update", "return"), label, curves))
    return _plot_series(series)[0]


def _build_update_series(panel: Panel, label: str, curves: list[list[tuple[int, float]]]) -> Series:
    """With early stopping the update counts differ by seed, so interpolate to the first's."""
    updates = [update for update, _ in curves[0]]
    values = [np.interp(updates, *np.transpose(curve)) for curve in curves]
    return Series(panel, label, updates, np.array(values))


def plot_dial_curves(study: StudyResults) -> Figure | None:
    """Plot the return against the dial, with the logged and the published returns.

    A published return that lies below all curves is outside the axis limits.
    """
    series, distances = [], defaultdict(list)
    for (dataset, label), results in study.seed_results.items():
        if curves := [result.curve for result in results if result.curve]:
            returns = np.array([curve.returns for curve in curves])
            series.append(Series(Panel(dataset, "dial", "return"), label, curves[0].dials, returns))
            if curves[0].distances:
                mean_distances = np.mean([curve.distances or [] for curve in curves], axis=0)
                distances[dataset].append((curves[0].dials, mean_distances))
    figure, panels = _plot_series(series, with_legend=False)
    for (dataset, *_), axes in panels.items():
        if (logged_return := study.find_logged_return(dataset)) is not None:
            axes.axhline(logged_return, color="0.5", linestyle="--", label="logged")
        bottom, top = axes.get_ylim()
        for name, value in study.config.data[dataset].published.items():
            style = _get_line_style(len(study.labels) + study.published_labels.index(name))
            if isinstance(value, list):
                axes.plot(*zip(*value, strict=True), "o", color="black", markersize=3, label=name)
                top = max(top, axes.get_ylim()[1])
            elif isinstance(value, float):
                axes.axhline(value, linewidth=0.8, label=name, **style)
                top = max(top, value + (value - bottom) / 20)
        axes.set_ylim(bottom, top)
        if distances[dataset]:
            right_axes = axes.twinx()
            for curve in distances[dataset]:
                right_axes.plot(
                    *curve, ":", color="black", label="distance from dial 0, on the right"
                )
            right_axes.set_ylim(0)
    return figure and _add_legend(figure)


def plot_search_metrics(study: StudyResults) -> Figure | None:
    """Plot each strategy's normalized metrics, with one row per number of episodes in a trial."""
    results = study.group_results("searches").get("all")
    if not (results and (by_episodes := stack_search_metrics(results))):
        return None
    figure = Figure((13, 2.7 * len(by_episodes)), layout="constrained")
    panels = figure.subplots(len(by_episodes), len(METRIC_NAMES), sharey="row", squeeze=False)
    for row, (episodes, (strategies, metrics)) in zip(panels, by_episodes.items(), strict=True):
        for axes, (name, values) in zip(row, normalize_metrics(metrics).items(), strict=True):
            axes.barh(strategies, values.mean(axis=0), xerr=compute_standard_error(values))
            direction = "more" if name in METRIC_NAMES[:2] else "less"
            axes.set(title=f"{name} ({direction} is better)", xlim=(0, 1.05))
        row[0].set_ylabel(f"{episodes}-episode trials")
        row[0].invert_yaxis()
    return figure


def _build_setting_series(study: StudyResults) -> Iterator[Series]:
    for name, entry in study.config.entries.items():
        if len(entry.vary) != 1:
            continue
        (setting,) = entry.vary
        for (dataset, label), run in study.planned_runs.items():
            if run.entry == name and study.get_results(dataset, label):
                setting_value = run.variant[setting]
                for case in study.config.data[dataset].sweeps or ["nominal"]:
                    means = study.compute_mean_returns(dataset, label, case)[:, None]
                    panel = Panel(f"{dataset} {case}", setting, "return")
                    yield Series(panel, name, [setting_value], means)


def _build_sweep_series(study: StudyResults) -> Iterator[Series]:
    for dataset, case in study.cases:
        if case == "nominal":
            continue
        sweep = find_sweep(study.config.data[dataset].plant, case)
        for label in study.labels:
            if results := study.get_results(dataset, label):
                returns = np.array([result.cases[case].returns for result in results])
                panel = Panel(f"{dataset} {case}", sweep.description, "return")
                yield Series(panel, label, sweep.values, returns)


def _plot_series(
    series: list[Series], with_legend: bool = True
) -> tuple[Figure | None, dict[Panel, Axes]]:
    """Plot `series` in a grid of panels. Series with the same panel and label form one line."""
    points: dict[Panel, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for panel, label, x_values, y_values in series:
        bounds = compute_confidence_interval(bootstrap_means(y_values))
        points[panel][label] += zip(x_values, y_values.mean(axis=0), *bounds, strict=True)
    if not (panels := [*points][:_MAX_PANELS]):
        return None, {}
    column_count = len(panels)
    if column_count >= 4:
        column_count = min(max(round(len(panels) ** 0.5 + 0.4), 2), 5)
    row_count, labels = -(-len(panels) // column_count), [*dict.fromkeys(x.label for x in series)]
    figure = Figure((max(3.6 * column_count, 6.5), 2.7 * row_count + 0.7), layout="constrained")
    axes_by_panel = {}
    for index, panel in enumerate(panels, 1):
        axes = axes_by_panel[panel] = figure.add_subplot(row_count, column_count, index)
        axes.set(title=panel.title, xlabel=fill(panel.x_label, 38), ylabel=panel.y_label)
        lines = points[panel]
        is_numeric = all(type(x) in (int, float) for line in lines.values() for x, *_ in line)
        for label, line in lines.items():
            line = sorted(line) if is_numeric else [(str(x), *rest) for x, *rest in line]
            x_values, mean, low, high = zip(*line, strict=True)
            style = _get_line_style(labels.index(label))
            axes.plot(x_values, mean, marker=".", label=label, zorder=3, **style)
            axes.fill_between(x_values, low, high, alpha=0.15, color=style["color"], linewidth=0)
    return _add_legend(figure) if with_legend else figure, axes_by_panel


def _get_line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", "-.")[index // 10 % 3]}


def _add_legend(figure: Figure) -> Figure:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
    column_count = int(figure.get_figwidth() / 2)
    figure.legend([*lines.values()], [*lines], loc="outside lower center", ncols=column_count)
    return figure
