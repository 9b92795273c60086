"""The floating-point operations in an update's matrix products, and the processor's peak rate."""

import math
import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from leeway.nn.precision import matmul_precision, multiply_matrices

_ROWS, _WIDTH, _CHAIN_LENGTH = 2000, 768, 20

# Maps the operation counts of a `cond`'s branches to the count of the `cond`.
BranchReducer = Callable[[Iterable[float]], float]


def count_flops(jaxpr: Jaxpr, reduce_branches: BranchReducer = min) -> float:
    """Count the floating-point operations of matrix products."""
    return sum(_iterate_equation_flops(jaxpr, reduce_branches))


def _iterate_equation_flops(jaxpr: Jaxpr, reduce_branches: BranchReducer) -> Iterator[float]:
    for equation in jaxpr.eqns:
        primitive = equation.primitive.name
        nested_flops = (count_flops(x, reduce_branches) for x in jaxprs_in_params(equation.params))
        if primitive == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            contracted_size = math.prod(
                equation.invars[0].aval.shape[axis] for axis in contracted_axes
            )
            yield 2 * contracted_size * equation.outvars[0].aval.size
        else:
            yield (
                reduce_branches(nested_flops)
                if primitive == "cond"
                else equation.params.get("length", 1) * sum(nested_flops)
            )


def measure_peak_flops(precision: str) -> float:
    """Return the floating-point operations per second that large matrix products reach."""
    rows, weights = jnp.ones((_ROWS, _WIDTH)), jnp.ones((_WIDTH, _WIDTH)) / _WIDTH
    chain = jax.jit(
        lambda x, w: jax.lax.fori_loop(0, _CHAIN_LENGTH, lambda _, x: multiply_matrices(x, w), x)
    )
    with matmul_precision(precision):
        times = timeit.repeat(lambda: chain(rows, weights).block_until_ready(), number=1, repeat=9)
    return _CHAIN_LENGTH * 2 * _ROWS * _WIDTH**2 / min(times)


def time_blas_operation(row_count: int, width: int, product_count: int) -> float:
    """Return NumPy's processor seconds per operation of a hidden layer's float32 product."""
    rows, weights = np.ones((row_count, width), np.float32), np.ones((width, width), np.float32)
    multiply = partial(np.matmul, rows, weights, out=np.empty_like(rows))
    seconds = timeit.timeit(multiply, timer=time.process_time, number=product_count)
    return seconds / (product_count * 2 * row_count * width**2)
