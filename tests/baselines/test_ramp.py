"""The knots of the dial's ramp, for improvements that are known functions of the weight."""

import numpy as np
from linear_plant import SINGLE_LOOP

from leeway.baselines.linear_law import LinearLaw
from leeway.baselines.mpc import MPCTuner
from leeway.baselines.pid import build_linear_law, tune_pid
from leeway.baselines.ramp import _FRACTIONS, _WEIGHTS, calibrate_ramp, select_knots
from leeway.baselines.tuning import TuningProblem
from leeway.plants.field import generate_case
from leeway.sysid.analysis import LogAnalysis


def test_knots_invert_linear_improvement():
    dials, weights = select_knots(_WEIGHTS)
    np.testing.assert_allclose(dials, [0, 0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(weights, _FRACTIONS, atol=1e-6)


def test_low_dials_keep_weights_below_unstable_blends():
    is_unstable = (_WEIGHTS > 0.4) & (_WEIGHTS < 0.8)
    dials, weights = select_knots(np.where(is_unstable, -np.inf, _WEIGHTS))
    blend_weights = np.interp(np.linspace(0, 1, 101), dials, weights)
    assert ((blend_weights <= 0.15) | (blend_weights >= 0.95)).all()
    assert 0 < blend_weights[5] < 0.15 and (np.diff(blend_weights) >= 0).all()


def test_every_usable_dial_is_beyond_unstable_blends():
    is_unstable = (_WEIGHTS > 0.05) & (_WEIGHTS < 0.2)
    dials, weights = select_knots(np.where(is_unstable, -np.inf, _WEIGHTS))
    blend_weights = np.interp(np.linspace(0, 1, 101), dials, weights)
    assert blend_weights[0] == 0 and blend_weights[-1] == 1
    assert (blend_weights[1:] >= 0.5).all() and (np.diff(blend_weights) >= 0).all()


def test_no_dial_is_unstable_on_changed_plant_that_both_controllers_tolerate():
    analysis = LogAnalysis(generate_case("underdamped", 2000).record_log())
    problem = TuningProblem(analysis, analysis.best_plant)
    tuner = MPCTuner(problem)
    signals, law = tuner.build_signals(tuner.best_tuning), tuner.build_law(tuner.best_tuning)
    both = LinearLaw.concatenate([build_linear_law(analysis.control_law, problem.model), law])

    def find_stable_plants(weight):
        blend = both.combine(np.array([[1 - weight], [weight]]))
        return np.isfinite(problem.predict_costs(signals, blend))

    is_tolerated = find_stable_plants(0) & find_stable_plants(1)
    assert not find_stable_plants(0.7)[is_tolerated].all()
    weights = calibrate_ramp(problem, signals, law).apply(np.linspace(0, 1, 11)[:, None])[:, 0]
    assert all(find_stable_plants(weight)[is_tolerated].all() for weight in weights)


def test_quarter_dial_gives_part_of_improvement_over_proportional_control():
    def compute_proportional_action(window):
        return 0.5 * (window.readings[:, -1, 1:] - window.readings[:, -1, :1])

    scenario = SINGLE_LOOP.sample_scenario()
    analysis = SINGLE_LOOP.build_exact_analysis(
        SINGLE_LOOP.record_log(scenario, policy=compute_proportional_action)
    )
    problem = TuningProblem(analysis, analysis.plant)
    law = tune_pid(problem)
    ramp = calibrate_ramp(problem, problem.signals, build_linear_law(law, problem.model))

    def simulate_reward(weight):
        def compute_blend(window):
            return (1 - weight) * compute_proportional_action(window) + weight * law.compute_action(
                window
            )

        return SINGLE_LOOP.record_log(
            scenario, policy=compute_blend, history=law.history
        ).mean_reward

    baseline, quarter, full = map(simulate_reward, ramp.apply(np.array([[0], [0.25], [1]]))[:, 0])
    assert 0.3 < (quarter - baseline) / (full - baseline) < 0.5
