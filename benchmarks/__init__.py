"""Leeway's benchmarks. `python -m benchmarks --help` lists them."""
