"""The default method: a residual policy, trained by backpropagation through a dynamics model.

`method` describes the stages, derives the settings from the log and assembles the method.
`policy` holds behavior cloning and the residual policy, and `actor_critic` trains that policy.

Terms:
    period: The sampling interval. A log has one row per period.
    signal: An observation (a measured output), a measured disturbance or a setpoint.
    reading: A signal's value in one row.
    state: The readings and any applied actions of the last `history` rows, as one vector.
    clone: The behavior cloning policy, which approximates the logged controller.
    dial: A policy input in [0, 1] that sets the strength of the regularization. The operator
        selects it after training. At 0 the policy equals the clone.
"""
