import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
import toy

import leeway
from benchmarks.fault_plants import load_process_plant
from benchmarks.faults import run_fault_campaign

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


def read_commands(page):
    lines = "".join(read_code_blocks(page, "sh")).splitlines()
    return [x.partition("#")[0].strip().removeprefix("uv run ") for x in lines if x]


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.is_file()
        assert not anchor or anchor in read_anchors(target)


def test_demo_halves_pi_cost_and_documented_commands_succeed(run, tmp_path, monkeypatch):
    result = json.loads(run("demo --json")[1])
    assert result["steady_run"]["verdict"] == "cannot tell"
    for plant in ("nominal", "worn"):
        assert result[plant]["controller"] < 0.5 * result[plant]["logged"]
    page = (tmp_path / "leeway-demo/run/report.html").read_text("utf-8")
    controller = leeway.Controller(tmp_path / "leeway-demo/run")
    campaign = run_fault_campaign(load_process_plant("tanks"), controller, 1.0, 1, seed=0)
    assert not any(x["unreported"] or x["acted on"] for x in campaign.values())
    assert all(x in page for x in ("Verdict: better", "PI loop", "autopilot on tanks"))

    combined_output = ""
    for name in ("README.md", "docs/tutorial.md"):
        lines = read_commands(name)
        assert "leeway demo" in lines
        monkeypatch.chdir(tmp_path / "leeway-demo")
        for line in lines[lines.index("cd leeway-demo") + 1 :]:
            status, output, errors = run(line.removeprefix("leeway "))
            assert status == 0, errors
            assert ("Note:" in errors) == ("--out steady-run" in line)
            combined_output += output
    expected_texts = "Verdict: cannot tell", "A test is needed", "No test is needed", "resumed from"
    assert all(x in combined_output for x in (*expected_texts, "Verdict: better", "Try dial 0."))

    files = "plant.csv --task task.toml --simulator simulator.py --json"
    assert json.loads(run(f"inspect {files}")[1])["findings"] == []
    repeated = json.loads(run(f"train {files} --out run")[1])
    assert (repeated["resumed_from"], repeated["verdict"]) == (repeated["updates"], "better")
    reported = json.loads(run("report run --json")[1])
    assert reported["recommended_dial"] == repeated["recommended_dial"] > 0

    exec(read_code_blocks("README.md", "python")[0], namespace := {})
    assert namespace["controller"].act(namespace["readings"], dial=0.5).status == "ok"

    Path("task.toml").write_text("mine")
    assert run("demo --out .")[0] == 2
    assert Path("task.toml").read_text() == "mine"


def test_readme_hopper_commands_with_reduced_steps(run, d4rl):
    Path("hopper_medium-v2.hdf5").symlink_to(d4rl / "hopper_medium-v2.hdf5")
    train, evaluate = (
        x.removeprefix("leeway ") for x in read_commands("README.md") if "hopper" in x
    )
    train += " --steps 1000 --set hidden=64,64 --json"
    assert [json.loads(run(train)[1])["resumed_from"] for _ in range(2)] == [0, 1000]
    evaluation = json.loads(run(evaluate + " --json")[1])
    assert len(evaluation["points"]) == 10
    assert evaluation["mean_return"] > 300  # The zero action scores about 170.


def test_deployment_example_matches_controller(tmp_path):
    example = read_code_blocks("docs/deployment.md", "python")[1]
    assert example.index("ORT_DISABLE_TELEMETRY") < example.index("import onnxruntime")
    exec(example, namespace := {})
    # Programs written for format version 1 feed no state.
    exec(example.replace('"state": self.state,', ""), stateless_namespace := {})
    log = leeway.read_log(toy.make_arrays(), toy.TASK.with_history(3))
    run = toy.train(log, "bc", tmp_path, {"steps": 100})
    loop, controller = namespace["Loop"](run.controller), leeway.Controller(run)
    stateless_loop, statuses = stateless_namespace["Loop"](run.controller), []
    for level in (40, 45, 61, np.nan, 50, 52, 51, 80):
        readings = {"level": level, "pump": 4.5}
        (action, status), move = loop.step(readings, 0.5), controller.act(readings, 0.5)
        assert action == pytest.approx(dict(move))
        assert stateless_loop.step(readings, 0.5) == (action, status)
        statuses.append(status)
    assert statuses == [0, 0, 0, 2, 2, 2, 0, 2]


@pytest.mark.parametrize("name", [x for x in leeway.__all__ if not x.endswith("Error")])
def test_public_signature_is_inspectable(name):
    assert inspect.signature(getattr(leeway, name)).parameters
