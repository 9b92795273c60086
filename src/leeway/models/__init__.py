"""Learned dynamics models, and the environments that roll them out.

The default method and off-policy evaluation use `residual` (an ARX fit plus residual networks)
in `env`, under the domain randomization of `randomization`. The other model-based methods use the
`gaussian` and `recurrent` ensembles that `trainer` fits, and LION rolls them out in
`pessimistic_env`. All three implement `base.DynamicsModel`.
"""
