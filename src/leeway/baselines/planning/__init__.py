"""An economic MPC with soft constraints and previews, for a task with `Task.planning_keys`.

Each period it minimizes, over the planned moves, the tracking errors, the move penalties, the
reward's economic terms and the constraints' violations. `design` builds it, `prediction` maps a
window and a preview to the program's data, and `solver` solves the program.
"""
