"""With a neural model, dial 0 is the recovered PID too."""

import numpy as np

from leeway.methods.leeway.method import LEEWAY
from leeway.methods.leeway.policy import build_clone_config, find_integral_columns
from leeway.plants.field import generate_case
from leeway.sysid.analysis import LogAnalysis


def test_clone_of_noisy_log_has_true_gain():
    case = generate_case("self-regulating", 4)
    assert case.description["historian_noise"]
    analysis = LogAnalysis(case.record_log(4000))
    settings = LEEWAY.resolve_settings("fast", case.task, {"dynamics": "neural"}, analysis)
    problem = LEEWAY.build_problem(settings, analysis, None)
    features, normalizer = problem.features, problem.normalizer

    def compute_gain(law):
        clone = build_clone_config(settings, features, law).linear_model
        column = (settings.history - 1) * len(case.task.signals)  # The latest measurement.
        scale = normalizer.action_half_range[0] / normalizer.reading_std[0]
        return -scale * clone.coefficients[0, column, 0], clone

    loop = case.true_loops[0]
    expected = loop.gain * (1 + case.task.period / loop.integral_time)
    gain, clone = compute_gain(problem.control_law)
    np.testing.assert_allclose(gain, expected, rtol=0.1)
    assert len([*find_integral_columns(clone, features)]) == 1
    assert abs(compute_gain(None)[0]) < 0.8 * abs(expected)  # A regression shrinks it.
