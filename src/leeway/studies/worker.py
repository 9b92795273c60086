"""Runs one job in its own process.

Usage: `python -m leeway.studies.worker STUDY_DIRECTORY WORK_DIRECTORY`. It reads a `Job` from
standard input and writes a `JobResult` to standard output, both as JSON.
"""

import csv
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from leeway.errors import LeewayError, build_unknown_name_error
from leeway.runs.assessment import Assessment
from leeway.runs.directory import RunDirectory
from leeway.studies.cache import ArtifactCache, CachedEvaluation, PolicyRef
from leeway.studies.executors import FAILURE_PREFIX
from leeway.studies.jobs import Job, compute_digest
from leeway.studies.results import CaseResult, DialCurve, JobResult, SelectionResult, VerdictResult
from leeway.studies.searches import simulate_searches

_MAX_METRIC_POINTS = 20  # A training metric is downsampled to this many points.


def run_job(cache: ArtifactCache) -> JobResult:
    """Train and evaluate the policy of `cache.job`, and run the job's additional analyses."""
    job, analyses = cache.job, cache.job.measures
    policy = cache.controller if job.training.method else cache.behavior_policy
    if analyses.tune:
        policy = policy._replace(dial=cache.tune_dial(analyses.tune))
    result = JobResult(job=job.key, dial=policy.dial, cases=_evaluate_cases(cache, policy))
    if job.training.method:
        result.seconds, run = cache.training_seconds, RunDirectory(Path(policy.source))
        result.metrics = {name: _read_metric(run, name) for name in analyses.metrics}
        if job.protocol.snapshots > 1:
            result.selection = _select_checkpoint(cache, policy.dial)
    if analyses.dials:
        curve = _evaluate_dials(cache, analyses.dials)
        result.curve = DialCurve(
            dials=analyses.dials,
            returns=[_round_significant(x.evaluation.mean_return) for x in curve],
            distances=[_round_significant(x.distance or 0, 3) for x in curve]
            if analyses.distance
            else None,
        )
        if analyses.searches:
            returns = [x.evaluation.points[0].returns for x in curve]
            source_json = job.source.model_dump_json(exclude_defaults=True)
            seed = int(compute_digest(source_json, job.seed), 16)
            result.searches = simulate_searches(analyses.dials, returns, analyses.searches, seed)
    if analyses.verdict:
        result.judged = _evaluate_verdict(cache)
    return result


def _evaluate_cases(cache: ArtifactCache, policy: PolicyRef) -> dict[str, CaseResult]:
    protocol = cache.job.protocol
    return {
        sweep or "nominal": _summarize_case(cache.evaluate_policy(policy, sweep, episodes))
        for sweep, episodes in {None: protocol.episodes, **protocol.sweeps}.items()
    }


def _select_checkpoint(cache: ArtifactCache, dial: float) -> SelectionResult:
    """Select the checkpoint with the highest nominal return, and evaluate it on new episodes."""
    curve = cache.evaluate_snapshots(dial)
    best_update = max(curve, key=lambda update: curve[update][1])
    return SelectionResult(
        curve=[(update, _round_significant(mean)) for update, (_, mean) in curve.items()],
        update=best_update,
        cases=_evaluate_cases(cache, curve[best_update][0]),
    )


def _summarize_case(cached: CachedEvaluation) -> CaseResult:
    points, standard_error = cached.evaluation.points, cached.evaluation.standard_error
    return CaseResult(
        returns=[_round_significant(point.mean_return) for point in points],
        error=standard_error and _round_significant(standard_error, 2),
        failures=sum(point.failures for point in points),
        offset=cached.offset and _round_significant(cached.offset, 3),
    )


def _evaluate_dials(cache: ArtifactCache, dials: Sequence[float]) -> list[CachedEvaluation]:
    """Evaluate the controller on the nominal plant at each of `dials`."""
    protocol, with_distance = cache.job.protocol, cache.job.measures.distance
    episode_counts = [(dial and protocol.dial_episodes) or protocol.episodes for dial in dials]
    return [
        cache.evaluate_policy(cache.controller._replace(dial=dial), None, int(count), with_distance)
        for dial, count in zip(dials, episode_counts, strict=True)
    ]


def _evaluate_verdict(cache: ArtifactCache) -> VerdictResult:
    """Return the run's verdict, with the true improvement on the plant at each of its dials."""
    verdict = Assessment.read(cache.train_controller(with_verdict=True).assessment).verdict
    assert verdict is not None
    baseline = cache.evaluate_policy(cache.behavior_policy, None, cache.job.protocol.episodes)
    logged_return = baseline.evaluation.mean_return
    curve = _evaluate_dials(cache, [improvement.dial for improvement in verdict.gains])
    for improvement in verdict.gains:
        improvement.estimate, improvement.low, improvement.high = (
            round(x, 3) for x in (improvement.estimate, improvement.low, improvement.high)
        )
    true_improvements = [
        round((x.evaluation.mean_return - logged_return) / abs(logged_return), 3) for x in curve
    ]
    return VerdictResult(verdict=verdict, gains=true_improvements)


def _read_metric(run: RunDirectory, name: str) -> list[tuple[int, float]]:
    """Return (update, mean value) pairs of the column `name`, from the last stage that logs it."""
    with run.metrics.open() as file:
        rows = [*(reader := csv.DictReader(file))]
    metric_names = (reader.fieldnames or ())[2:]
    if name not in metric_names:
        raise build_unknown_name_error("metric", name, metric_names)
    stage = next(row["stage"] for row in reversed(rows) if row[name])
    rows = [row for row in rows if row["stage"] == stage]
    points = np.array([(row["update"], row[name]) for row in rows], float)
    chunks = np.array_split(points, min(_MAX_METRIC_POINTS, len(points)))
    return [(int(chunk[-1, 0]), _round_significant(chunk[:, 1].mean(), 4)) for chunk in chunks]


def _round_significant(value: float, digits: int = 5) -> float:
    return float(f"{value:.{digits}g}")


if __name__ == "__main__":
    result_stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # A simulator's output, even from C code, must not corrupt the result.
    try:
        requested_job = Job.model_validate_json(sys.stdin.read())
        with result_stream:
            job_result = run_job(ArtifactCache(requested_job, *map(Path, sys.argv[1:3])))
            result_stream.write(job_result.model_dump_json())
    except (LeewayError, OSError) as error:
        sys.exit(f"{FAILURE_PREFIX}{error}")
