"""Validates every job before any starts, so that a misspelling does not surface hours later."""

from functools import cache
from pathlib import Path

from leeway.errors import InputError, build_unknown_name_error
from leeway.methods import find_method
from leeway.plants.policies import RANDOM_POLICY
from leeway.plants.registry import load_plant, load_simulator
from leeway.studies.jobs import Job, resolve_path, resolve_script
from leeway.tuning import parse_strategy_name


def validate_jobs(jobs: list[Job], study_directory: Path) -> None:
    """Raise `InputError` for a missing file, an unknown name or an invalid setting in `jobs`."""
    if not jobs:
        return
    get_plant = cache(lambda name: load_plant(resolve_script(name, study_directory)))
    get_method = cache(lambda name: find_method(resolve_script(name, study_directory)))
    validate_simulator = cache(lambda name, plant: load_simulator(name, get_plant(plant).task))
    for job in jobs:
        plant, training = get_plant(job.source.plant), job.training
        for name in job.input_files:
            if not (path := resolve_path(name, study_directory)).exists():
                raise InputError(
                    f"There is no file {path}. Check the path and its environment variables."
                )
        policy_names = [*plant.policies, RANDOM_POLICY]
        if (policy := job.source.policy) and policy not in (*job.input_files, *policy_names):
            raise build_unknown_name_error(
                f"{plant.name} policy", policy, [*policy_names, "a path"]
            )
        if training.simulator and not training.simulator_script:
            validate_simulator(job.qualify_simulator_name(plant.name), job.source.plant)
        if training.method:
            method, analyses = get_method(training.method), job.measures
            method.resolve_settings(training.preset, plant.task, training.settings)
            if method.needs_simulator and not training.simulator:
                raise InputError(
                    f"Method {method.name} needs a simulator. Set simulator in its entry."
                )
            if not method.has_dial and (analyses.tune or analyses.dials or analyses.verdict):
                raise InputError(
                    f"Method {method.name} has no dial. Remove tune, dials and verdict from its "
                    "entry."
                )
        for name in job.measures.searches.strategies if job.measures.searches else ():
            parse_strategy_name(name)
