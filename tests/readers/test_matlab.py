import pickle

import numpy as np
import pytest
import scipy.io
from sample_tables import assert_reads_frame, make_frame, make_task
from table_layouts import save_matlab_7_3

import leeway
from leeway import InputError
from leeway.readers.tables import limits

FRAME = make_frame(np.arange(50) * 2.0)
TIME, TEMP, TARGET, VALVE = FRAME.to_numpy().T
SCALARS = {"target": 45.0, "note": "a text"}


def save_matlab_5(path, variables):
    def convert_value(value):
        if isinstance(value, dict):
            return {name: convert_value(x) for name, x in value.items()}
        if not isinstance(value, list):
            return value
        if isinstance(value[0], dict):
            return np.array([(*x.values(),) for x in value], [(x, object) for x in value[0]])
        return np.fromiter(value, object)

    scipy.io.savemat(path, convert_value(variables), do_compression=True)


@pytest.mark.parametrize("save", [save_matlab_5, save_matlab_7_3])
@pytest.mark.parametrize(
    ("variables", "columns"),
    [
        ({"run": {"t": TIME, "y": TEMP, "io": {"u": VALVE}}}, "run.t run.y run.io.u"),
        ({"t": TIME, "y": np.column_stack([TEMP, VALVE])}, "t y(:,1) y(:,2)"),
        ({"t": TIME, "s": [{"values": TEMP}, {"values": VALVE}]}, "t s(1).values s(2).values"),
        ({"r": FRAME.to_dicts()}, "r.time r.temp r.valve"),
        ({"c": [TIME, TEMP, VALVE]}, "c{1} c{2} c{3}"),
    ],
    ids=["struct", "matrix", "struct array", "struct for each row", "cell array"],
)
def test_variable_is_named_by_matlab_expression(tmp_path, save, variables, columns):
    save(tmp_path / "log.mat", variables | SCALARS)
    time, temp, valve = columns.split()
    task = make_task(
        time=time,
        observations={"temp": {"column": temp}},
        actions={"valve": {"column": valve, "min": 0, "max": 100}},
    )
    assert_reads_frame(leeway.read_log(tmp_path / "log.mat", task), FRAME, 2)


@pytest.mark.parametrize("save", [save_matlab_5, save_matlab_7_3])
def test_unequal_vectors_and_oversized_file_are_refused(tmp_path, monkeypatch, save):
    path = tmp_path / "log.mat"
    save(path, {"time": TIME, "temp": TEMP[1:], "target": np.zeros(10**4), "valve": VALVE})
    with pytest.raises(InputError, match="'temp' has 49 elements"):
        leeway.read_log(path, make_task())
    monkeypatch.setattr(limits, "MAX_EXPANDED_BYTES", 50_000)
    with pytest.raises(InputError, match="over 0 MB"):
        leeway.read_log(path, make_task())


@pytest.mark.parametrize("name", ["log.pkl", "log.csv", "log.npz", "log.mat"])
def test_pickle_is_refused_under_any_suffix(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps(FRAME.to_dict(as_series=False)))
    with pytest.raises(InputError, match=f"{name}: it is a pickle"):
        leeway.read_log(tmp_path / name, make_task())
