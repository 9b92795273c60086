import pytest

from leeway import InputError, Task

TOML = """
reward = "-abs(level - target)"
[observations]
level = {}
[disturbances]
inflow = {}
[setpoints]
target = {}
[actions]
pump = { min = 0, max = 10 }
"""
LOOP = '[[loops]]\nmeasurement = "level"\nsetpoint = "target"\naction = "pump"\n'
RESPONSE = '[[responses]]\ninput = "pump"\noutput = "level"\n'


def load_task(tmp_path, tables):
    (tmp_path / "task.toml").write_text(TOML + tables)
    return Task.load(tmp_path / "task.toml")


def test_loops_and_responses_survive_serialization(tmp_path):
    task = load_task(tmp_path, f"{LOOP}gain = 3\nintegral_time = 600\n{RESPONSE}gain = -2")
    restored = Task(**task.model_dump(mode="json", exclude_defaults=True)).with_history(400)
    assert (restored.loops[0].gain, restored.loops[0].derivative_time) == (3, None)
    assert restored.responses[0].gain == (-2, -2)
    assert task.is_equivalent(load_task(tmp_path, ""))


def test_task_without_loops_serializes_no_new_key(tmp_path):
    assert not {"loops", "responses"} & load_task(tmp_path, "").model_dump().keys()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", None),
        ("sign = -1", -1),
        ("gain = [0, 2]", 1),
        ("gain = [-1, 2]", None),
        ("gain = 0", 0),
    ],
)
def test_known_sign_follows_sign_or_gain(tmp_path, keys, expected):
    assert load_task(tmp_path, RESPONSE + keys).responses[0].known_sign == expected


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (LOOP.replace('"level"', '"levl"'), "loops: Unknown measurement 'levl'. Did you mean"),
        (LOOP.replace('"target"', '"level"'), "Unknown setpoint 'level'"),
        (LOOP.replace('"pump"', '"inflow"'), "Unknown action 'inflow'"),
        (LOOP.replace("[[loops]]", "[loops]"), r"start each with \[\[loops\]\]"),
        (LOOP * 2, "action = 'pump' is in 2 loops"),
        (LOOP + "gain = 0", "gain = 0 is no controller"),
        (LOOP + "integral_time = -5", "integral_time = -5 is negative"),
        (RESPONSE.replace('"pump"', '"target"'), "responses: Unknown input 'target'"),
        (RESPONSE * 2, "are in 2 tables"),
        (RESPONSE + "sign = 2", "sign: Input should be -1, 0 or 1"),
        (RESPONSE + "dead_time = -1", "dead_time = -1 is negative"),
        (RESPONSE + "gain = [1, 2, 3]", "give a number, or an interval"),
        (RESPONSE + "gain = [2, 1]", r"is reversed; give \[1, 2\]"),
        (RESPONSE + "sign = -1\ngain = [1, 2]", "sign = -1 contradicts gain"),
    ],
)
def test_invalid_table_raises_input_error(tmp_path, tables, message):
    with pytest.raises(InputError, match=message):
        load_task(tmp_path, tables)
