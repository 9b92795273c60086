"""Aggregates the stored results of a study's planned runs for its tables and plots."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from leeway.studies.config import Study
from leeway.studies.jobs import PlannedRun, compute_digest
from leeway.studies.results import JobResult
from leeway.studies.statistics import bootstrap_means, sample_normal_means


class StudyResults:
    """The results of a study, indexed by data set, label and case.

    A label is an entry's name with its varied settings, or the name of a published result. A case
    is "nominal" or the name of a sweep. With snapshots, each trained label is followed by one for
    its selected checkpoint, whose results hold only the cases.

    Attributes:
        config: The study file.
        run_count: The number of planned runs.
        finished: Each planned run that has a result, with that result.
        planned_runs: One planned run for each data set and label.
        seed_results: For each data set and label, one result per finished seed.
        labels: The entries' labels, in the file's order.
        published_labels: The names of the published results.
        cases: Every pair of a data set and one of its cases.
    """

    def __init__(
        self, config: Study, runs: list[PlannedRun], results: Mapping[str, JobResult]
    ) -> None:
        self.config, self.run_count = config, len(runs)
        self.finished = [(run, results[run.job.key]) for run in runs if run.job.key in results]
        self.planned_runs = {(run.data, run.label): run for run in runs}
        self.seed_results: dict[tuple[str, str], list[JobResult]] = {}
        for run, result in self.finished:
            self.seed_results.setdefault((run.data, run.label), []).append(result)
            if result.selection:
                selected = JobResult(job=result.job, dial=result.dial, cases=result.selection.cases)
                self.seed_results.setdefault((run.data, run.labels[-1]), []).append(selected)
        self._seed_counts = Counter((run.data, label) for run in runs for label in run.labels)
        self.labels = [*dict.fromkeys(label for run in runs for label in run.labels)]
        self.published_labels = [
            *dict.fromkeys(label for dataset in config.data.values() for label in dataset.published)
        ]
        self.cases = [
            (name, case)
            for name, dataset in config.data.items()
            for case in ("nominal", *dataset.sweeps)
        ]

    def compute_mean_returns(self, dataset: str, label: str, case: str) -> np.ndarray:
        """Return each seed's mean return, of shape [seeds]. A published result has one value."""
        published = self.config.data[dataset].published.get(label, {})
        if isinstance(published, float):
            published = {"nominal": published}
        if isinstance(published, dict) and case in published:
            return np.array([published[case]])
        return np.array([np.mean(x.cases[case].returns) for x in self.get_results(dataset, label)])

    def get_standard_error(self, dataset: str, label: str, case: str) -> float:
        """Return the standard error over episodes if there is exactly one result, otherwise 0."""
        results = self.get_results(dataset, label)
        return (results[0].cases[case].error or 0) if len(results) == 1 else 0

    def resample_mean_return(self, dataset: str, label: str, case: str) -> np.ndarray:
        """Return the mean return followed by its resamples, of shape [1 + resamples].

        Several seeds are bootstrapped, with the same resampled seeds in every case. A single
        result is resampled from a normal distribution. The array is empty if there is no result.
        """
        if not len(means := self.compute_mean_returns(dataset, label, case)):
            return means
        if len(means) > 1:
            rng_seed = int(compute_digest(dataset, label), 16)
            return np.append(means.mean(), bootstrap_means(means, rng_seed))
        rng_seed = int(compute_digest(dataset, label, case), 16)
        standard_error = self.get_standard_error(dataset, label, case)
        return np.append(means, sample_normal_means(means[0], standard_error, rng_seed))

    def is_complete(self, dataset: str, label: str) -> bool:
        """Return whether every planned seed has a result."""
        return len(self.get_results(dataset, label)) == self._seed_counts[dataset, label]

    def get_results(self, dataset: str, label: str) -> list[JobResult]:
        """Return one result per finished seed."""
        return self.seed_results.get((dataset, label), [])

    def find_logged_return(self, dataset: str) -> float | None:
        """Return the behavior policy's return on the nominal plant, if an entry measured it."""
        for name, entry in self.config.entries.items():
            if not entry.method and self.get_results(dataset, name):
                return float(self.compute_mean_returns(dataset, name, "nominal")[0])
        return None

    def group_results(self, field_name: str) -> dict[str, list[JobResult]]:
        """Group the results in which the `JobResult` field `field_name` is set.

        Returns:
            The group "all", one group per label and per seed if there are several, and one for
            each of the data sets' `groups`. Empty if no result has the field.
        """
        selected = [(run, result) for run, result in self.finished if getattr(result, field_name)]
        groups = defaultdict(list, all=[result for _, result in selected])
        for get_group_name in (lambda run: run.label, lambda run: f"seed {run.job.seed}"):
            if len({get_group_name(run) for run, _ in selected}) > 1:
                for run, result in selected:
                    groups[get_group_name(run)].append(result)
        for run, result in selected:
            for group in self.config.data[run.data].groups:
                groups[f"{group} data"].append(result)
        return dict(groups) if selected else {}


def stack_search_metrics(
    results: list[JobResult],
) -> dict[int, tuple[list[str], dict[str, np.ndarray]]]:
    """Stack the metrics of the dial searches that all of `results` have in common.

    Returns:
        For each number of episodes per trial, the strategy names and each metric as an array of
        shape [results, strategies].
    """
    rows = [
        {(search.episodes, search.strategy): search.measures for search in result.searches or ()}
        for result in results
    ]
    strategies_by_episodes = defaultdict(list)
    for episodes, strategy in rows[0]:
        if all((episodes, strategy) in row for row in rows):
            strategies_by_episodes[episodes].append(strategy)
    return {
        episodes: (
            strategies,
            {
                metric: np.array([[row[episodes, x][metric] for x in strategies] for row in rows])
                for metric in rows[0][episodes, strategies[0]]
            },
        )
        for episodes, strategies in strategies_by_episodes.items()
    }
