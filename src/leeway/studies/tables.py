"""A study's Markdown tables. A table with no data is omitted.

The docs quote these tables, and tests/studies/test_committed.py compares them line by line.
"""

from collections.abc import Callable, Iterator

import numpy as np

from leeway.plants.robots import ROBOTS
from leeway.studies.aggregation import StudyResults, stack_search_metrics
from leeway.studies.markdown import (
    escape_markdown,
    format_grid,
    format_mean,
    format_number,
    format_table,
    format_with_interval,
)
from leeway.studies.results import JobResult, VerdictResult
from leeway.studies.searches import METRIC_NAMES, normalize_metrics
from leeway.studies.statistics import compute_p_values, compute_standard_error

_MAX_LOW_DIAL = 0.5  # The dial table shows the worst result at any positive dial up to this one.
_MIN_IMPROVEMENT = 0.1  # Fraction of the logged return at which a case counts as improvable.

CellFormatter = Callable[[str, str, str], str]  # Takes a data set, a label and a case.


def render_tables(study: StudyResults) -> str:
    """Return the Markdown document with all of the study's tables."""
    is_real = {dataset: run.job.real for (dataset, _), run in study.planned_runs.items()}
    sources = [
        f"{heading}: {', '.join(names)}."
        for heading, real in (("Real data", True), ("Regenerated data", False))
        if (names := [dataset for dataset in is_real if is_real[dataset] == real])
    ]
    blocks = [
        f"# {escape_markdown(study.config.title or 'Study')}",
        f"{len(study.finished)} of {study.run_count} runs. {escape_markdown(' '.join(sources))}",
        "Brackets hold a 95% bootstrap interval over the training seeds. ± is a standard error: "
        "over a single run's episodes, or over the curves that were searched.",
    ]
    for render_section in (
        _render_returns,
        _render_normalized_scores,
        _render_selected_updates,
        _render_ratios,
        _render_significance_tests,
        _render_dial_curves,
        _render_offsets,
        _render_verdicts,
        _render_searches,
        _render_training_times,
    ):
        blocks.extend(render_section(study))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _build_cells(
    study: StudyResults, labels: list[str], format_cell: CellFormatter
) -> dict[str, dict[str, str]]:
    """Return a grid with one row per label, and one column per data set and case."""

    def format_heading(dataset: str, case: str) -> str:
        if len(study.config.data) == 1:
            return case
        return f"{dataset} {case}" if study.config.data[dataset].sweeps else dataset

    return {
        label: {
            format_heading(dataset, case): format_cell(dataset, label, case)
            for dataset, case in study.cases
        }
        for label in labels
    }


def _build_dataset_cells(
    study: StudyResults, format_cell: Callable[[str, str], str]
) -> dict[str, dict[str, str]]:
    """Return a grid with one row per label, and one column per data set."""
    return {
        label: {dataset: format_cell(dataset, label) for dataset in study.config.data}
        for label in study.labels
    }


def _render_returns(study: StudyResults) -> Iterator[str]:
    def format_cell(dataset: str, label: str, case: str) -> str:
        if not len(means := study.compute_mean_returns(dataset, label, case)):
            return ""
        text = format_mean(means, standard_error=study.get_standard_error(dataset, label, case))
        return text if study.is_complete(dataset, label) else f"{text}, from {len(means)} so far"

    labels = study.labels + study.published_labels
    yield format_grid("Return", _build_cells(study, labels, format_cell))


def _render_normalized_scores(study: StudyResults) -> Iterator[str]:
    def format_cell(dataset: str, label: str, case: str) -> str:
        config = study.config.data[dataset]
        robot = ROBOTS.get(config.plant.lower())
        means = study.compute_mean_returns(dataset, label, case)
        # The reference returns are of whole, undiscounted episodes.
        if config.scoring or not (robot and robot.reference_returns and len(means)):
            return ""
        return format_mean(robot.reference_returns.compute_score(means), 1)

    labels = study.labels + study.published_labels
    yield format_grid("D4RL-normalized score", _build_cells(study, labels, format_cell))


def _render_selected_updates(study: StudyResults) -> Iterator[str]:
    def format_cell(dataset: str, label: str) -> str:
        results = study.get_results(dataset, label)
        return ", ".join(str(x.selection.update) for x in results if x.selection)

    yield format_grid("Selected update, by seed", _build_dataset_cells(study, format_cell))


def _render_ratios(study: StudyResults) -> Iterator[str]:
    """Render ratios to each reference. With negative returns, they are fractions of its cost."""
    for reference in study.config.relative_to:
        yield format_grid(f"Times {reference}", _build_ratio_cells(study, reference))


def _build_ratio_cells(study: StudyResults, reference: str) -> dict[str, dict[str, str]]:
    def format_mean_ratio(label: str, cases: list[tuple[str, str]]) -> str:
        pairs = [
            [study.resample_mean_return(dataset, name, case) for name in (label, reference)]
            for dataset, case in cases
        ]
        if not pairs or not all(
            len(candidate) and len(baseline) and baseline.all() for candidate, baseline in pairs
        ):
            return ""
        ratios = np.mean([candidate / baseline for candidate, baseline in pairs], axis=0)
        seed_count = min(len(study.get_results(dataset, label)) for dataset, _ in cases)
        if seed_count > 1:
            return format_with_interval(ratios[0], ratios[1:], 2)
        return format_number(ratios[0], 2)

    labels = [label for label in study.labels if label != reference]
    cells = _build_cells(
        study, labels, lambda dataset, label, case: format_mean_ratio(label, [(dataset, case)])
    )
    sweep_cases = [
        (dataset, case)
        for dataset, case in study.cases
        if case != "nominal" and len(study.compute_mean_returns(dataset, reference, case))
    ]
    for label in labels if len(sweep_cases) > 1 else ():
        cells[label]["mean of the sweeps"] = format_mean_ratio(label, sweep_cases)
    return cells


def _render_significance_tests(study: StudyResults) -> Iterator[str]:
    pairs = {
        f"{candidate} over {baseline}": (candidate, baseline)
        for candidate, baselines in study.config.tests.items()
        for baseline in baselines
    }

    def format_cell(dataset: str, label: str, case: str) -> str:
        candidate, baseline = (study.compute_mean_returns(dataset, x, case) for x in pairs[label])
        if not (len(candidate) and len(baseline)):
            return ""
        baseline_name = pairs[label][1]
        if len(candidate) == 1 or (
            len(baseline) == 1 and study.config.entries[baseline_name].method
        ):
            return "needs two seeds"
        baseline_error = study.get_standard_error(dataset, baseline_name, case)
        p_values = compute_p_values(candidate, baseline, baseline_error)
        return ", ".join(f"{p:.3f}" if p >= 0.001 else "under 0.001" for p in p_values or ())

    yield format_grid("One-sided p: z, Welch", _build_cells(study, [*pairs], format_cell))


def _render_dial_curves(study: StudyResults) -> Iterator[str]:
    """Render improvements over the behavior policy if it is an entry, and otherwise returns."""
    headings = [
        "Dial 0",
        f"Worst to {_MAX_LOW_DIAL}",
        "Best",
        "Its return",
        "At dial",
        "Dial 1",
        "Tuned dial",
    ]
    for label in study.labels:
        rows_by_unit: dict[str, list[list[str]]] = {"improvement, %": [], "return": []}
        for dataset in study.config.data:
            results = study.get_results(dataset, label)
            logged_return = study.find_logged_return(dataset)
            if results and results[0].curve:
                is_tuned = study.planned_runs[dataset, label].job.measures.tune
                tuned_dial = format_mean(np.array([x.dial for x in results]), 2) if is_tuned else ""
                rows_by_unit["improvement, %" if logged_return else "return"].append(
                    [dataset, *_format_curve_cells(results, logged_return), tuned_dial]
                )
        for unit, rows in rows_by_unit.items():
            yield format_table([f"{label}: {unit}", *headings], rows)


def _format_curve_cells(results: list[JobResult], logged_return: float | None) -> list[str]:
    curves = [result.curve for result in results if result.curve]
    dials, values = np.array(curves[0].dials), np.array([curve.returns for curve in curves])
    best_return = format_mean(values.max(axis=1)) if logged_return and len(results) == 1 else ""
    if logged_return:
        values = 100 * (values - logged_return) / abs(logged_return)
    decimals = (0 if len(results) > 1 else 1) if logged_return else None

    def format_minimum(dial_mask: np.ndarray) -> str:
        return format_mean(values[:, dial_mask].min(axis=1), decimals) if dial_mask.any() else ""

    return [
        format_minimum(dials == 0),
        format_minimum((dials > 0) & (dials <= _MAX_LOW_DIAL)),
        format_mean(values.max(axis=1), decimals),
        best_return,
        format_mean(dials[values.argmax(axis=1)], 2),
        format_minimum(dials == 1),
    ]


def _render_offsets(study: StudyResults) -> Iterator[str]:
    def format_cell(dataset: str, label: str, case: str) -> str:
        cases = [result.cases[case] for result in study.get_results(dataset, label)]
        offsets = [x.offset for x in cases if x.offset is not None]
        return f"{max(offsets):.3f}, {sum(x.failures for x in cases)}" if offsets else ""

    yield format_grid("Worst offset, failures", _build_cells(study, study.labels, format_cell))


def _render_verdicts(study: StudyResults) -> Iterator[str]:
    headings = ["Verdicts", "Cases", "Verdict better", "Of those, worse"]
    headings += [f"Improvable by {_MIN_IMPROVEMENT:.0%}", "Of those, verdict better"]
    yield format_table(
        [*headings, "Improvement realized", "Interval coverage"],
        (
            [group, *format_calibration_cells([x.judged for x in results if x.judged])]
            for group, results in study.group_results("judged").items()
        ),
    )


def format_calibration_cells(cases: list[VerdictResult]) -> list[str]:
    """Compare the verdicts of off-policy evaluation with the true improvements on the plant.

    Returns:
        The numbers of cases, of `better` verdicts, of false `better` verdicts, of improvable cases
        and of improvable cases with a `better` verdict. Then the mean fraction of the attainable
        improvement that the recommended dial realizes, and the coverage of the intervals.
    """
    true_improvements = np.array([case.gains for case in cases])  # [cases, dials]
    intervals = [[(x.dial, x.low, x.high) for x in case.verdict.gains] for case in cases]
    dials, low, high = np.transpose(intervals, (2, 0, 1))
    is_better = np.array([case.verdict.word == "better" for case in cases])
    recommended_dials = np.array([[case.verdict.recommended_dial or 0] for case in cases])
    realized = true_improvements[np.isclose(dials, recommended_dials)]
    attainable = true_improvements.max(axis=1)
    is_improvable = attainable >= _MIN_IMPROVEMENT
    masks = (
        np.ones_like(is_better),
        is_better,
        is_better & (realized < 0),
        is_improvable,
        is_better & is_improvable,
    )
    realized_fractions = (is_better * realized)[is_improvable] / attainable[is_improvable]
    coverage = ((low <= true_improvements) & (true_improvements <= high)).mean()
    return [
        *(str(mask.sum()) for mask in masks),
        f"{realized_fractions.mean():.0%}" if is_improvable.any() else "",
        f"{coverage:.0%}",
    ]


def _render_searches(study: StudyResults) -> Iterator[str]:
    for group, results in study.group_results("searches").items():
        for episodes, (strategies, metrics) in stack_search_metrics(results).items():
            title = f"{group}, {episodes}-episode trials"
            columns = [
                [
                    f"{mean:.2f} ± {error:.2f}"
                    for mean, error in zip(x.mean(0), compute_standard_error(x), strict=True)
                ]
                for x in normalize_metrics(metrics).values()
            ]
            trial_counts = [format_number(x, 1) for x in metrics["trials"].mean(axis=0)]
            rows = zip(strategies, *columns, trial_counts, strict=True)
            yield format_table([f"Scaled: {title}", *METRIC_NAMES, "trials"], rows)
            columns = [
                [format_number(x, 2) for x in metrics[name].mean(axis=0)] for name in METRIC_NAMES
            ]
            rows = zip(strategies, *columns, strict=True)
            yield format_table([f"Raw: {title}", *METRIC_NAMES], rows)


def _render_training_times(study: StudyResults) -> Iterator[str]:
    def format_cell(dataset: str, label: str) -> str:
        seconds = [x.seconds for x in study.get_results(dataset, label) if x.seconds is not None]
        return f"{np.median(seconds):.0f}" if seconds else ""

    yield format_grid("Processor seconds to train", _build_dataset_cells(study, format_cell))
