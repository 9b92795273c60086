"""The methods' shared part for a task with constraints, previews or discrete actions.

`policy` is the planner of `leeway.baselines.planning` under one tuning. `simulation` replays the
log under it, `search` tunes it and finds its back-offs, and `stage` is the training of `mpc` and of
the default method.
"""
