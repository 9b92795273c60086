"""The tables that bring files of earlier format versions up to the current one, in memory."""

import json
from collections.abc import Callable
from importlib.resources import files
from typing import Any

type Document = dict[str, Any]

# Settings added after format version 1, as (method, setting, value). The value reproduces the
# behavior of a run that was stored without the setting. It may be a function of the run's stored
# settings. Example: ("leeway", "horizon", lambda settings: 1 / (1 - settings["discount"])).
ADDED_SETTINGS: list[tuple[str, str, Any]] = [
    ("leeway", "unit_root_tolerance", 0.0),
    ("leeway", "dynamics", "neural"),
    ("leeway", "use_recovered_pid", False),
    *((method, "normalize", True) for method in ("pql", "rfqi", "hydro")),
    *((method, "fail_state", "absorbing") for method in ("rfqi", "hydro")),
    ("hydro", "clone_simulated", True),
    ("hydro", "rollout_noise", 0.0),
    ("lion", "value_steps", None),
    ("lion", "distance_weight", 1.0),
    ("leeway", "select_observations", False),
]

# By the format version that they upgrade from: ordered (old, new) replacements in checkpoint array
# names. Each matches one or more whole components of the dotted name.
CHECKPOINT_RENAMES: dict[int, list[tuple[str, str]]] = {
    1: [
        ("practice.twin", "practice.model"),
        ("soft.target", "soft.target_critics"),
        ("improve.target", "improve.target_critic"),
        ("improve.threshold", "improve.uncertainty_threshold"),
        ("acting_latents", "policy_latents"),
        ("added", "added_count"),
        ("after", "sas_network"),
        ("alarm", "disagreement_scale"),
        ("autoencoder", "vae"),
        ("average", "ema_network"),
        ("averaging", "calibration"),
        ("base", "linear_model"),
        ("before", "sa_network"),
        ("best", "early_stopping"),
        ("bounds", "observation_bounds"),
        ("centre", "center"),
        ("centring", "centering"),
        ("change", "perturbation"),
        ("checks", "validation_count"),
        ("correction", "policy"),
        ("emphasis", "input_scale"),
        ("explorer", "exploration_actor"),
        ("familiar", "support"),
        ("frame", "policy"),
        ("gain", "log_gain"),
        ("goes_on", "has_next_row"),
        ("held_out_rows", "validation_rows"),
        ("highest", "max_priority"),
        ("imagination", "env"),
        ("jitter", "action_noise_std"),
        ("lag", "delay"),
        ("landmarks", "support"),
        ("latent", "dynamics"),
        ("leaning", "member_weights"),
        ("learner", "agent"),
        ("least", "prediction_min"),
        ("lines", "coefficients"),
        ("made", "is_sampled"),
        ("mean", "first_moment"),
        ("moments", "opt_state"),
        ("most", "prediction_max"),
        ("outcome_mean", "target_mean"),
        ("outcome_std", "target_std"),
        ("pair", "networks"),
        ("pass_share", "pass_fraction"),
        ("plateaus", "plateau_count"),
        ("position", "env_state"),
        ("practice", "env"),
        ("push", "disturbance"),
        ("pushes", "disturbance"),
        ("reach", "correction_scale"),
        ("read_out", "readout"),
        ("regression", "regressor"),
        ("reward_spread", "reward_std"),
        ("sent", "perturbed_actions"),
        ("settled", "target_dynamics"),
        ("simulated", "simulated_batch"),
        ("sizes", "perturbation_scales"),
        ("slope", "coupling"),
        ("soft", "agent"),
        ("square", "second_moment"),
        ("starts", "start_rows"),
        ("statistics", "covariances"),
        ("surprises", "residuals"),
        ("top_reward", "max_reward"),
        ("update", "transition"),
        ("updates", "update_count"),
        ("usual", "behavior_model"),
        ("usual_action", "mean_action"),
        ("wish", "setpoint"),
    ]
}

# What the `leeway` method derived from the log in format version 1.
_VERSION_1_DERIVED_SETTINGS = {
    *("history", "twin_history", "clone_history", "lookahead", "batch_size", "discount"),
    *("trace", "daring", "twin_hidden", "twin_steps", "steps", "shortening"),
}


def migrate_document(kind: str | None, content: Document, target_version: int) -> Document:
    """Return the content of a JSON document in format version `target_version`.

    Args:
        kind: The document class's `document_kind`. None if it has no migration.
        content: The parsed document, without its checksum.
        target_version: At least `content["format_version"]`.
    """
    for version in range(content["format_version"], target_version):
        if migrate := _DOCUMENT_MIGRATIONS.get((kind, version)):
            content = migrate(content)
    if kind == "run":  # Adding a setting does not raise the format version.
        content = content | {"settings": _add_missing_settings(content)}
    return content | {"format_version": target_version}


def migrate_array_name(name: str, stored_version: int) -> str:
    """Return the current name of an array in a checkpoint of format version `stored_version`."""
    for version, rules in sorted(CHECKPOINT_RENAMES.items()):
        if version >= stored_version:
            for old, new in rules:
                name = f".{name}.".replace(f".{old}.", f".{new}.")[1:-1]
    return name


def _add_missing_settings(run: Document) -> Document:
    settings = dict(run["settings"])
    for method, name, value in ADDED_SETTINGS:
        if method == run["method"] and name not in settings:
            settings[name] = value(settings) if callable(value) else value
    return settings


def _infer_overrides(run: Document) -> Document:
    """Version 1 did not store overrides: they are the settings that differ from its defaults.

    An override of a setting that was derived from the log cannot be recognized.
    """
    table = json.loads(files("leeway.runs").joinpath("version_1_defaults.json").read_bytes())
    presets, task, settings = table[run["method"]], dict(run["task"]), dict(run["settings"])
    defaults = presets["paper"] | presets["published"].get(task.get("name"), {})
    defaults |= presets["fast"] if run["preset"] == "fast" else {}
    if "horizon" in task and "period" in task:
        defaults["discount"] = 1 - task["period"] / task["horizon"]
    defaults["shortening"] = min(1, settings["steps"] / defaults["steps"])
    derived = _VERSION_1_DERIVED_SETTINGS if run["method"] == "leeway" else set()
    overrides = {
        name: value
        for name, value in settings.items()
        if name not in derived and value != defaults[name]
    }
    return run | {"overrides": overrides}


# By document kind and the format version that they upgrade from. A new optional field needs none.
_DOCUMENT_MIGRATIONS: dict[tuple[str | None, int], Callable[[Document], Document]] = {
    ("run", 1): _infer_overrides,
}
