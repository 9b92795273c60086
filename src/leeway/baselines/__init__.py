"""Classical control in NumPy, from an identified model: PID tuning and linear MPC."""
