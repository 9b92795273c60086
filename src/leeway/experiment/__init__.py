"""Experiment design: the closed-loop test that makes a plant identifiable."""
