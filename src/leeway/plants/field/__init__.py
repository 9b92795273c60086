"""Simulated process plants with their logging controllers and historians, generated from a seed."""

from leeway.plants.field.case import FieldCase
from leeway.plants.field.generation import (
    CONSTRAINED_FAMILIES,
    DEVELOPMENT_FAMILIES,
    FAMILIES,
    FIRST_HELD_OUT_SEED,
    NONLINEAR_FAMILIES,
    RECONSTRUCTIONS,
    generate_case,
)
from leeway.plants.field.scoring import CHANGED_PLANTS, Score, score_policy, score_variants

__all__ = [
    "CHANGED_PLANTS",
    "CONSTRAINED_FAMILIES",
    "DEVELOPMENT_FAMILIES",
    "FAMILIES",
    "FIRST_HELD_OUT_SEED",
    "NONLINEAR_FAMILIES",
    "RECONSTRUCTIONS",
    "FieldCase",
    "Score",
    "generate_case",
    "score_policy",
    "score_variants",
]
