import runpy
import subprocess
import sys

import pytest

import leeway
from leeway.methods import METHODS
from leeway.plants import PLANTS
from leeway.plants.registry import load_plant
from leeway.registry import Registry
from leeway.tuning import STRATEGIES

REGISTRIES = [
    pytest.param(METHODS, "methods", "train", id="methods"),
    pytest.param(PLANTS, "plants", "evaluate", id="plants"),
    pytest.param(STRATEGIES, "tuning", "tune", id="strategies"),
]


@pytest.mark.parametrize(("registry", "package", "command"), REGISTRIES)
def test_entries_resolve_within_package_and_appear_in_help(registry, package, command, run):
    help_words = run(f"{command} --help")[1].replace(",", " ").replace(".", " ").split()
    # A fresh copy, because undoing another test's patch leaves the object in place of its path.
    namespace = runpy.run_module(f"leeway.{package}.__init__")
    (declared,) = (value for value in namespace.values() if isinstance(value, Registry))
    for name, path in declared.data.items():
        assert path.startswith(f"leeway.{package}.")
        assert not isinstance(registry[name], str)
        assert name in " ".join(help_words).replace("- ", "-").split()  # Help wraps at hyphens.


def test_method_keys_match_method_names():
    assert [method.name for method in METHODS.values()] == [*METHODS]


def test_family_entry_receives_full_lower_case_name(monkeypatch):
    monkeypatch.setitem(PLANTS, "mock:NAME", lambda name: name)
    assert load_plant("Mock:Kiln") == "mock:kiln"
    with pytest.raises(leeway.InputError, match=r"Unknown plant 'tanks:kiln'.*mock:NAME"):
        load_plant("tanks:kiln")


def test_cli_import_loads_no_numerical_library():
    code = "import sys, leeway.cli; print({'jax', 'numpy', 'pydantic'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
