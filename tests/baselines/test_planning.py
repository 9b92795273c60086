"""The planner's predictions and its solver, against the true plant and an exact solver."""

from dataclasses import replace

import numpy as np
import pytest
from linear_plant import LinearPlant, build_log
from scipy.optimize import minimize

from leeway.baselines.forecast import sample_previews
from leeway.baselines.planning import solver
from leeway.baselines.planning.design import PlanDesign
from leeway.baselines.planning.penalties import Penalties
from leeway.baselines.planning.probing import OperatingPoint
from leeway.baselines.tuning import TuningProblem
from leeway.data.formula import Formula
from leeway.data.preview import get_logged_previews
from leeway.data.window import Window
from leeway.errors import InputError
from leeway.sysid.analysis import LogAnalysis

PLANT = LinearPlant([[2, 1]], [[10, 6]], [[4, 2]], has_disturbance=True)
HISTORY, PREVIEW = 44, 12


def build_design(rule):
    task = PLANT.build_task(
        {"min": -1, "max": 1},
        reward="-u0 - 0.2 * abs(change(u0))",
        disturbances={"feed": {"preview": PREVIEW}},
        constraints={"band": {"rule": rule}},
    )
    analysis = PLANT.build_exact_analysis(PLANT.record_log(PLANT.sample_scenario(800, 0.5), task))
    return PlanDesign(TuningProblem(analysis, analysis.plant), HISTORY)


@pytest.fixture(scope="module")
def design():
    return build_design("-0.5 <= y0 <= 1")


def test_previewed_step_moves_margins_by_its_true_response(design):
    window = Window(np.zeros((1, HISTORY, 3)), np.zeros((1, HISTORY, 1)))
    preview = 1.0 * (np.arange(1, PREVIEW + 1) >= 5)[None]
    features = design.predictor.compute_features(design.form, window, preview)
    margins = features[0, design.form.feature_edges[1] :].reshape(2, -1) * design.limits.scales[0]
    scenario = PLANT.sample_scenario(design.form.horizon.length + 1)
    scenario.loads[:], scenario.exogenous[:5], scenario.exogenous[5:] = 0, 0, 1
    readings, _ = PLANT.simulate(scenario, lambda window: np.zeros((1, 1)))
    expected = readings[design.form.horizon.points[0] + 1, 0]
    assert expected[0] == 0 and expected[-1] == pytest.approx(1)
    np.testing.assert_allclose(margins, [expected + 0.5, 1 - expected], atol=1e-6)


def test_solver_converges_to_exact_first_move(design, monkeypatch):
    monkeypatch.setattr(solver, "ITERATION_COUNT", 3000)
    form, rng = design.form, np.random.default_rng(0)
    count = form.feature_edges[0]
    rows, weights = rng.normal(size=(form.point_count, count)), rng.uniform(1, 5, form.point_count)
    hessian, gradient = np.diag(rng.uniform(0.5, 2, count)), 3 * rng.normal(size=count)
    margins, applied = rng.normal(1, 1, (2, form.point_count)).clip(-0.2, None) + 0.2, 0.3

    def compute_cost(moves):
        violations = np.minimum(margins + np.outer([1, -1], rows @ moves), 0)
        return moves @ hessian @ moves / 2 + gradient @ moves + (weights * violations**2).sum() / 2

    limits = {"type": "ineq", "fun": lambda x: 1 + np.outer([1, -1], applied + x.cumsum()).ravel()}
    expected = minimize(compute_cost, np.zeros(count), constraints=limits, tol=1e-12).x
    assert abs(applied + expected.cumsum()).max() == pytest.approx(1)
    move = solver.Solver.from_cost(form, hessian, rows, weights, 1).compute_move(
        form, (np.zeros((1, count)), gradient[None]), margins.reshape(1, -1), np.array([[applied]])
    )
    assert move[0, 0] == pytest.approx(expected[0], abs=1e-4)


def test_float32_move_matches_float64_on_ill_conditioned_plant():
    plant = LinearPlant([[2, 1.9], [1.9, 2]], [[20, 22], [22, 20]], [[1, 2], [2, 1]])
    task = plant.build_task({"min": -5, "max": 5}, constraints={"top": {"rule": "y0 <= 3"}})
    log = plant.record_log(plant.sample_scenario(800, 0.5), task)
    analysis = plant.build_exact_analysis(log)
    design = PlanDesign(TuningProblem(analysis, analysis.plant), HISTORY)
    window = log.get_windows(np.arange(100, 300), HISTORY)
    features = design.predictor.compute_features(design.form, window, None)
    tuning = design.unpack_tuning(np.zeros(design.tuning_size))
    program = design.build_solver(tuning._replace(damping=tuning.damping - 2))

    def compute_moves(dtype):
        rounded = features.astype(dtype).astype(float)
        *gradients, margins = np.split(rounded, design.form.feature_edges[:-1], axis=1)
        return program.compute_move(design.form, gradients, margins, window.applied[:, -1])

    error = abs(compute_moves(np.float32) - compute_moves(np.float64)).max()
    assert error < 1e-6


def test_nonlinear_rule_is_refused_by_name():
    with pytest.raises(InputError, match=r"constraints\.band: the margin .* is far from linear"):
        _ = build_design("cos(9 * y0) < 0.9").limits


def test_penalties_become_limits_and_bonus_does_not(design):
    log = design.point.log
    reward = "-u0 - 5 * max(1 - y0, 0) ** 2 + 2 * min(0, 3 - y0) + max(y0 - 2, 0) - max(u0, 0)"
    point = OperatingPoint(
        replace(log, task=log.task.model_copy(update={"reward": reward})), ["y0"]
    )
    penalties = Penalties.from_reward(point)
    assert set(penalties.rules.values()) == {"1 - y0 <= 0", "3 - y0 >= 0"}
    values = {"y0": np.array([0.0, 4]), "u0": np.ones(2)}
    assert Formula(penalties.remaining_reward)(values, {}).tolist() == [-2, 0]


def test_clock_target_is_reached_exactly_and_anticipated():
    plant = LinearPlant([[2]])
    task = plant.build_task(
        reward="-abs(y0 - where(hour < 0.1, 0, 1)) - 0.2 * abs(change(u0))",
        disturbances={"hour": {"clock": "day"}},
        setpoints={"r0": {}},
    )
    readings, actions = plant.simulate(plant.sample_scenario(800))
    hours = np.arange(len(readings)) * task.period / 3600
    analysis = LogAnalysis(build_log(np.insert(readings, 1, hours, axis=1), actions, task))
    design = PlanDesign(TuningProblem(analysis, analysis.plant), HISTORY)
    program = design.build_solver(design.unpack_tuning(np.zeros(design.tuning_size)))

    def select_action(window):
        applied, hour = window.applied[:, -1], next(clock)
        timed = Window(np.insert(window.readings, 1, hour, axis=2), window.applied)
        features = design.predictor.compute_features(design.form, timed, None)
        *gradients, margins = np.split(features, design.form.feature_edges[:-1], axis=1)
        return applied + program.compute_move(design.form, gradients, margins, applied)

    clock, scenario = iter(hours), plant.sample_scenario(150, 0)
    scenario.loads[:] = 0
    outputs = plant.simulate(scenario, select_action, HISTORY)[0][:, 0]
    np.testing.assert_allclose(outputs[[20, 140]], [0, 1], atol=0.03)
    assert 0.3 < outputs[73] < 0.9  # The target steps in row 72, and the dead time is 4 rows.


@pytest.mark.parametrize(
    ("reward", "expected"), [("-u0 - u1", [True, True]), ("-u0 - abs(change(u1))", [True, False])]
)
def test_priced_action_leaves_loop_whose_measurement_keeps_logged_range(reward, expected):
    plant = LinearPlant([[2, 1], [0.3, 1.5]])
    task = plant.build_task(reward=reward, constraints={"floor": {"rule": "y0 >= -1"}})
    analysis = LogAnalysis(plant.record_log(plant.sample_scenario(1000), task))
    assert analysis.is_action_tunable.tolist() == expected
    limits = PlanDesign(TuningProblem(analysis, analysis.plant), HISTORY).limits
    assert limits.names == ["floor", "logged range of y1"][: sum(expected)]


@pytest.mark.parametrize(("level_count", "is_exact"), [(3, True), (20, False)])
def test_forecast_of_rounded_measurement_has_errors_and_schedule_has_none(
    design, level_count, is_exact
):
    log = design.point.log
    levels = ((level_count - 1) * (1 + np.sin(np.arange(len(log) + 1) / 30)) / 2).round()
    readings, next_readings = log.readings.copy(), log.next_readings.copy()
    readings[:, 1], next_readings[:, 1] = levels[:-1], levels[1:]
    log = replace(log, readings=readings, next_readings=next_readings)
    exact = get_logged_previews(log, np.arange(len(log)))
    assert (sample_previews(log, design.problem.model, 0) == exact).all() == is_exact
