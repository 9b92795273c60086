"""Exported functions compared with JAX's own results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from leeway import LeewayError
from leeway.data.formula import FUNCTIONS, Formula
from leeway.exporting.graph import build_model
from leeway.exporting.lowering import lower_function
from leeway.exporting.simplify import simplify_graph
from leeway.runtime.controller import open_session

RNG = np.random.default_rng(0)
WINDOWS = RNG.normal(size=(7, 12, 4)).astype(np.float32)
WEIGHT, SQUARE = (RNG.normal(size=(4, n)).astype(np.float32) for n in (3, 4))
KNOTS, LEVELS = np.float32([-1, 0, 0.5, 2]), np.float32([3, 1, 2, -4])
FORMULA = (
    "where(a > b or not a <= 0.2 and b != 0, abs(a) ** 1.5 / 3, -clip(b, -0.5, a))"
    " + min(cos(a), sin(b), 0.3) * max(exp(a), tanh(b)) - log(sqrt(1 + b ** 2))"
    " + (-1 < change(a) < 1) + (a >= b) + (a == a)"
)


def iterate_admm(x, iteration_count):
    z = dual = jnp.zeros_like(x)
    for _ in range(iteration_count):
        primal = (z - dual) @ (0.1 * SQUARE) + x
        z = jnp.clip(primal + dual, -1, 1)
        dual += primal - z
    return z


def sum_ramps(x):
    slopes = np.diff(LEVELS) / np.diff(KNOTS)
    return LEVELS[0] + jnp.clip(x[..., None] - KNOTS[:-1], 0, np.diff(KNOTS)) @ slopes


CASES = {
    "indexing": lambda x: (
        *(x[:, -1], x[:, 1:], x[:, None, :2, 1], x[:, ::-2], x[:, [0, 5, 5]], x[:, 0, [2, 1]]),
        *(x[:, [0, 3], [1, 2]], x[:, 2:][:, 1], x, *jnp.split(x, [1], 2), *jnp.unstack(x, axis=2)),
        jax.lax.slice_in_dim(x, 1, 9, 3, axis=1),
    ),
    "variable indices": lambda x: (
        jnp.take_along_axis(x, x[:, :, 0].argmax(1)[:, None, None], 1),
        jnp.asarray(WEIGHT)[x[:, 0].argmin(1)],
        jnp.asarray(WEIGHT)[x[:, :3].argmin(2), np.arange(3)],
        jnp.asarray(LEVELS)[(100 * jnp.abs(x[:, 0])).astype(int)],
    ),
    "joining": lambda x: (
        *(
            jnp.stack([x, x], 2),
            jnp.tile(x, (1, 2, 1)),
            jnp.repeat(x, 3, 0),
            x.mT,
            jnp.ones_like(x),
        ),
        *(jnp.pad(x, ((0, 0), (1, 2), (0, 1))), x.at[..., 1].set(x[..., 0]), x.at[:, 1:3].add(2)),
        jnp.broadcast_to(LEVELS, (3 * x.shape[0], 4)),
    ),
    "products": lambda x: (
        *(
            x @ WEIGHT,
            x @ LEVELS,
            x[:, 0] @ SQUARE @ WEIGHT + 1,
            (x[:, 1] @ WEIGHT - 2) * KNOTS[:3],
        ),
        *(jnp.einsum("bij,bi->bj", x, x[..., 0]), jnp.einsum("bij,kj->bki", x, WEIGHT.T)),
        *(jnp.pad(x[:, 2, :3], ((0, 0), (0, 1))) @ WEIGHT, x[:, 3] * LEVELS + x[:, 4]),
        x[:, 5] @ WEIGHT[:, :1] + x[:, 6],
    ),
    "reductions": lambda x: (
        *(x.max((1, 2)), x.min(1), x.mean(2), (x > 1).any(1), (x > -1).all(2), x.cumsum(1)),
        jnp.linalg.norm(x, axis=1),
    ),
    "activations": lambda x: (
        *(f(x) for f in (jax.nn.relu, jax.nn.silu, jax.nn.softplus, jax.nn.elu, jax.nn.gelu)),
        *(f(x) for f in (jnp.round, jnp.floor, jnp.ceil, jnp.sign, jnp.square)),
        *(jnp.arctanh(0.9 * jnp.tanh(x)), jax.lax.rsqrt(1 + x**4), jnp.isfinite(jnp.log(x))),
    ),
    "clips": lambda x: (
        *(jnp.clip(0.5 - x, 0, 1), jnp.clip(jnp.clip(x, -1, 1), -1, 1), jnp.where(x > 0, x, 0)),
        *(jnp.clip(jnp.clip(x, -1, 0), 0.5, 1), jnp.clip(x, KNOTS, 2), jnp.clip(x, 1, -1)),
        *(jnp.where(x > 0, x > 1, x < -1), jnp.where(x != 0, x, 1), (x > 0) ^ (x > 1)),
    ),
    "interpolation": lambda x: (
        *(jnp.interp(x[:, 0], KNOTS, LEVELS), jnp.searchsorted(KNOTS, x)),
        jnp.interp(jnp.round(2 * x) / 2, KNOTS, LEVELS, "extrapolate", "extrapolate"),
    ),
    "loops": lambda x: (
        iterate_admm(x[:, 0], 5),
        jax.lax.fori_loop(0, 3, lambda i, y: jnp.tanh(y @ SQUARE + i * x[:, 1]), x[:, 0]),
    ),
    "formula": lambda x: (Formula(FORMULA)({"a": x[:, 0], "b": x[:, 1]}, {"a": x[:, 2]}, jnp),),
}


def export_function(function, row_shape=WINDOWS.shape[1:]):
    inputs, outputs = lower_function(function, {"x": row_shape})
    outputs = simplify_graph(inputs, outputs)
    return build_model(inputs, {f"y{index}": node for index, node in enumerate(outputs)})


def run_model(model, x):
    return open_session(model.SerializeToString(), "The model").run(None, {"x": x})


@pytest.mark.parametrize("name", CASES)
def test_exported_function_matches_jax(name):
    expected_outputs = jax.jit(CASES[name])(WINDOWS)
    outputs = run_model(export_function(CASES[name]), WINDOWS)
    for index, (output, expected) in enumerate(zip(outputs, expected_outputs, strict=True)):
        np.testing.assert_allclose(output, expected, 1e-5, 1e-5, err_msg=str(index), strict=True)


def test_formula_case_calls_every_function():
    assert [name for name in FUNCTIONS if f"{name}(" not in FORMULA] == []


def test_nan_reaches_the_output_of_a_clipped_network():
    def compute_action(x):
        return (jnp.clip(jnp.tanh(jax.nn.relu(x @ SQUARE + 1) @ WEIGHT), -1, 1),)

    (action,) = run_model(export_function(compute_action, (4,)), np.full((9, 4), np.nan, "f"))
    assert np.isnan(action).all()


def test_unused_result_is_not_lowered():
    model = export_function(lambda x: (-x, jnp.sort(x).mean())[:1])
    assert [node.op_type for node in model.graph.node] == ["Neg"]


@pytest.mark.parametrize(
    ("interpolate", "max_node_count"),
    [(lambda x: jnp.interp(x, KNOTS, LEVELS), 50), (sum_ramps, 8)],
    ids=["interp", "ramps"],
)
def test_piecewise_linear_map_is_compact(interpolate, max_node_count):
    model = export_function(lambda x: (interpolate(x),), (4,))
    assert len(model.graph.node) <= max_node_count
    (output,) = run_model(model, WINDOWS[:, 0])
    np.testing.assert_allclose(output, np.interp(WINDOWS[:, 0], KNOTS, LEVELS), atol=1e-5)


def test_admm_iteration_takes_at_most_six_nodes():
    first_count, second_count = (
        len(export_function(lambda x, n=n: (iterate_admm(x, n),), (4,)).graph.node) for n in (5, 15)
    )
    assert second_count - first_count <= 6 * 10


@pytest.mark.parametrize(
    ("function", "message"),
    [(jnp.sort, "primitive sort, which"), (lambda x: jax.lax.rev(x, [0]), "along the batch axis")],
)
def test_unsupported_operation_is_named(function, message):
    with pytest.raises(LeewayError, match=message):
        export_function(lambda x: (function(x),))
