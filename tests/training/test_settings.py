"""Field names in the code, and documented names everywhere that a user sees a setting."""

import pytest
import toy

from leeway.errors import InputError
from leeway.methods import METHODS
from leeway.training.settings import PretrainBudget


@pytest.mark.parametrize(
    ("method", "alias", "field"),
    [
        ("leeway", "caution", "disagreement_weight"),
        ("leeway", "wariness", "ood_weight"),
        ("lion", "caution", "ood_weight"),
        ("leeway", "twin_steps", "model_steps"),
        ("vgdf", "boldness", "q_weight"),  # The subclass redeclares it with another default.
    ],
)
def test_override_accepts_only_documented_name(method, alias, field):
    settings = METHODS[method].resolve_settings("fast", toy.TASK, {alias: 3})
    assert getattr(settings, field) == settings.model_dump()[alias] == 3
    with pytest.raises(InputError, match=f"Bad setting: {alias}: "):
        METHODS[method].resolve_settings("fast", toy.TASK, {alias: -1})
    with pytest.raises(InputError, match=field):
        METHODS[method].resolve_settings("fast", toy.TASK, {field: 3})


@pytest.mark.parametrize("method", METHODS)
def test_aliases_are_unique(method):
    aliases = METHODS[method].settings_class.get_aliases()
    assert len(set(aliases.values())) == len(aliases)


def test_repr_in_study_cache_keys_is_unchanged():
    assert repr(METHODS["bc"].resolve_settings("fast", toy.TASK, {})) == (
        "BCSettings(steps=20000, batch_size=256, anneal=True, precision='auto', shortening=1, "
        "hidden=(256, 256), rate=0.002)"
    )


@pytest.mark.parametrize(("steps", "expected"), [(10_000, 1000), (2000, 500), (300, 300)])
def test_pretrain_budget_scales_steps_within_bounds(steps, expected):
    assert PretrainBudget(fraction=0.1, min_steps=500).cap_steps(steps) == expected
