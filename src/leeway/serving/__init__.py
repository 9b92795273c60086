"""Runs controllers on a plant over OPC UA, without JAX."""

import logging

# asyncua logs a traceback for each lost connection, which the service reports as one event. Without
# a handler, Python would print them. They still reach an application's own handlers.
logging.getLogger("asyncua").addHandler(logging.NullHandler())
