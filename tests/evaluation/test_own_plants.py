"""A user's environments, plant files, policies and sweeps."""

import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from test_manual import read_code_blocks

import leeway
from leeway import InputError
from leeway.evaluation import rollout
from leeway.plants.registry import load_plant

PLANT_FILE, GYMNASIUM_EXAMPLE = read_code_blocks("docs/reference/own-plants.md", "python")
ENVIRONMENT_FILE = """
import gymnasium
import numpy as np

class Ramp(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 9), gymnasium.spaces.Box(-1, 2)

    def __init__(self, gain=1, length=3):
        self.gain, self.length, self.is_closed = gain, length, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), self.gain * action[0], False, self.time == self.length, {}

    def close(self):
        self.is_closed = True

make_env = Ramp
"""
RAMP_PLANT_FILE = """
import leeway
STEPS = 4
TASK = leeway.Task(
    reward="x", failure="x > 5", observations={"x": {}}, actions={"u": {"min": 0, "max": 1}}
)
def reset(count):
    return {"x": 0, "slope": 1}
def step(state, action):
    return {"x": state["x"] + state["slope"] * action["u"]}
"""
exec(ENVIRONMENT_FILE, _namespace := {})
Ramp = _namespace["Ramp"]


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def get_returns(evaluation):
    return [point.mean_return for point in evaluation.points]


def test_environment_object_keeps_changes_and_stays_open():
    environment = Ramp()
    environment.gain = 10
    result = leeway.evaluate(lambda x: 1.5 * x, plant=environment, episodes=3)
    assert result.points[0].returns == [10 * (0 + 1.5 + 2)] * 3  # The action 3 is clipped to 2.
    assert (result.plant, result.normalized_score, environment.is_closed) == ("Ramp", None, False)


@pytest.mark.parametrize(
    ("environment", "times"),
    [
        (Ramp(), [0, 1, 2, 0, 1]),
        (gymnasium.wrappers.TimeLimit(Ramp(), 2), [0, 1, 0, 1, 0]),
        (Ramp(length=None), [0, 1, 2, 3, 4]),
    ],
)
def test_collected_log_follows_episode_ends(environment, times):
    log = leeway.collect(environment, policy=lambda x: x[0] / 4, rows=5)
    assert log.readings[:, 0].tolist() == (4 * log.actions[:, 0]).tolist() == times


def test_endless_episode_is_rejected(monkeypatch):
    monkeypatch.setattr(rollout, "_MAX_EPISODE_LENGTH", 5)
    with pytest.raises(InputError, match="did not end in 5 steps"):
        leeway.evaluate("random", plant=Ramp(length=None))


def test_random_policy_is_uniform_and_seeded():
    def evaluate(seed):
        return leeway.evaluate("random", plant=Ramp(length=1), episodes=500, seed=seed).points[0]

    assert evaluate(0) == evaluate(0) != evaluate(1)
    assert (evaluate(0).mean_return, evaluate(0).std) == pytest.approx((0.5, 3 / 12**0.5), abs=0.1)


@pytest.mark.parametrize("plant", [Ramp, "ramp_file.py", "ramp_module:UserRamp"])
def test_sweep_sets_keyword(plant):
    Path("ramp_file.py").write_text(ENVIRONMENT_FILE)
    Path("ramp_module.py").write_text(ENVIRONMENT_FILE + "gymnasium.register('UserRamp', Ramp)")
    result = leeway.evaluate(lambda x: [1], plant=plant, sweep={"gain": [0.5, 2]}, episodes=2)
    assert (result.sweep, result.meaning, get_returns(result)) == ("gain=0.5,2", "gain", [1.5, 6])


def test_own_values_replace_built_in_grid():
    def evaluate(sweep):
        return leeway.evaluate(lambda x: [0, 0], plant="world2d", sweep=sweep, episodes=3)

    assert get_returns(evaluate("wind=-0.4,-0.3")) == get_returns(evaluate("wind"))[:2]


def test_plant_file_follows_task_until_failure():
    Path("ramp.py").write_text(RAMP_PLANT_FILE)
    result = leeway.evaluate(lambda x: 1, plant=Path("ramp.py"), sweep="slope=3,1", episodes=2)
    assert [(x.mean_return, x.failures) for x in result.points] == [(3 + 6, 2), (1 + 2 + 3 + 4, 0)]


def test_plant_file_supplies_preview():
    source = RAMP_PLANT_FILE.replace("actions=", 'disturbances={"d": {"preview": 2}}, actions=')
    Path("ramp.py").write_text(source.replace('"slope": 1', '"d": 0, "d_preview": [[1, 2]]'))
    env = load_plant("ramp.py").reset(None, np.zeros(3), np.random.default_rng(0))
    assert env.get_preview(np.array([0, 2])).tolist() == [[1, 2], [1, 2]]


def test_documented_plant_file_works_with_evaluate_and_tune(dial_run, run):
    Path("plant.py").write_text(PLANT_FILE)
    Path("run").mkdir()
    for path in dial_run.path.glob("*.*"):
        Path("run", path.name).write_bytes(path.read_bytes())
    command = "evaluate run --plant plant.py --sweep gain=0,1 --dial 0.5 --json"
    output = run(command)[1]
    uncontrolled, controlled = (point["mean_return"] for point in json.loads(output)["points"])
    assert uncontrolled == pytest.approx(-2.5 * 200, rel=0.4)  # E|level − 50| is 2.5.
    assert controlled > uncontrolled / 3
    assert run(command)[1] == output
    tuning = json.loads(run("tune run --plant plant.py --budget 3 --override-verdict --json")[1])
    assert tuning["dial"] > 0


def test_documented_gymnasium_example_runs():
    exec(GYMNASIUM_EXAMPLE, namespace := {})
    assert namespace["log"].episode_count == 5
    assert [point.value for point in namespace["result"].points] == [5, 10]


def test_normalized_score_uses_d4rl_references(run):
    output = json.loads(run("evaluate random --plant hopper --episodes 2 --json")[1])
    assert output["normalized_score"] == pytest.approx(
        (output["mean_return"] + 20.27) / 32.546, 1e-3
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"run": lambda x: [1, 2]}, r"returned \[1, 2\].*shape \(1,\)"),
        ({"run": lambda x: np.nan}, "returned nan"),
        ({"run": 3}, "policy is a int"),
        ({"plant": 3}, "plant is a int"),
        ({"plant": dict}, "dict returned a dict"),
        ({"plant": "no_such_module:Ramp"}, "Unknown plant"),
        ({"plant": "missing.py"}, "no plant file"),
        ({"sweep": "gain"}, "its values"),
        ({"sweep": "gian=1"}, "unexpected keyword argument 'gian'"),
        ({"sweep": "gain=1,inf"}, "finite numbers"),
        ({"sweep": {"gain": 1}}, "one parameter with its values"),
        ({"plant": Ramp(), "sweep": "gain=1"}, "function that returns"),
        ({"plant": "exchanger", "sweep": "dead-time=60"}, "from -4 to 6"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        leeway.evaluate(**{"run": "random", "plant": Ramp} | arguments)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def reset", "def start", "no function reset"),
        ("TASK", "OTHER", "needs a task"),
        ("STEPS = 4", "", "STEPS of the plant"),
        ("import leeway", "import leeway(", "SyntaxError"),
        ('"x": 0', '"y": 0', "reset .* no 'x'"),
        ('"x": 0', '"x": [0, 0, 0]', "10 rows of numbers for 'x'"),
        ('action["u"]', 'action["u"] / 0', "NaN or infinity for 'x'"),
        ('action["u"]', 'action["v"]', "plant ramp.py raised KeyError at line 10"),
        ('{"x": state', '{"slop": 1, "x": state', "Did you mean 'slope'"),
    ],
)
def test_invalid_plant_file_is_rejected(old, new, message):
    Path("ramp.py").write_text(RAMP_PLANT_FILE.replace(old, new))
    with pytest.raises(InputError, match=message):
        leeway.evaluate("random", plant="ramp.py")
