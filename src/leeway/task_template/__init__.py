"""Infers a task file from a table: from its tag names, confirmed by its data."""
