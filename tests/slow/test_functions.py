"""Every tensor function in PyTensor gives PyTensor's result, alone and in random compositions."""

import inspect

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from differential import check_function, check_model
from pytensor.graph import Op
from pytensor.graph.traversal import ancestors

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(5)
# Within (0, 1), where most functions are defined, and well conditioned.
MATRICES = [RNG.uniform(0.1, 0.25, (3, 3)) + 0.6 * np.eye(3) for _ in range(4)]
VECTORS = [RNG.permutation([0.2, 0.45, 0.7]) + 0.06 * i for i in range(3)]
M, V = MATRICES[0], VECTORS[0]
MODULES = (pt.signal, pt.special, pt.linalg, pt)
FUNCTIONS = {
    name: function
    for module in MODULES
    for name, function in vars(module).items()
    if not name.startswith("_") and (inspect.isfunction(function) or isinstance(function, Op))
}

# How to call those that take more than tensors, as functions of a matrix and a vector.
CALLS = {
    "alloc": lambda f, m, v: f(v, 2, 3),
    "arange": lambda f, m, v: f(v[0] * 10).sum(),
    "betaincinv": lambda f, m, v: f(m, m.T, v),
    "bincount": lambda f, m, v: f(pt.as_tensor([0, 2, 0]), weights=v),
    "broadcast_to": lambda f, m, v: f(v, (2, 3)),
    "cast": lambda f, m, v: [f(10 * m, "int8"), f(m, "float32") > 0.5],
    "cho_solve": lambda f, m, v: [f((pt.tril(m), True), v), f((pt.triu(m), False), m.T)],
    "choose": lambda f, m, v: f(pt.as_tensor([0, 2, 1]), m),
    "compress": lambda f, m, v: f(v > 0.3, m, axis=0).sum(0),
    "convolve2d": lambda f, m, v: f(m, m[:2, :2]),
    "eigh": lambda f, m, v: [part**2 for part in f(m @ m.T + pt.diag(3 * v))],
    "einsum": lambda f, m, v: [f("ij,j,ik->k", m, v, m), f("ii->i", m)],
    "expand_dims": lambda f, m, v: f(m, (0, 2)),
    "full": lambda f, m, v: f((2, 2), v[0]),
    "fill_diagonal": lambda f, m, v: f(m, v[0]),
    "fill_diagonal_offset": lambda f, m, v: f(m, v[0], 1),
    "grad": lambda f, m, v: f(pt.sin(m @ v).sum(), v),
    "hessian": lambda f, m, v: f(pt.sin(M @ v).sum(), v),
    "inc_subtensor": lambda f, m, v: [f(m[[0, 0, 1], 1], v), f(m[::2], v), f(m[v.argsort()], v)],
    "interp": lambda f, m, v: [f(m.ravel(), v.sort(), v**2), f(v, [0, 0.5, 1], m[0])],
    "interpolate1d": lambda f, m, v: f(v, m[0])(m[1]),
    "inverse_permutation": lambda f, m, v: f(v.argsort()),
    "jacobian": lambda f, m, v: f(pt.sin(M @ v), v),
    "join": lambda f, m, v: f(1, m, v[:, None], np.ones((3, 2))),
    "lstsq": lambda f, m, v: f(m, m.T, 1e-9)[0],
    "lu_solve": lambda f, m, v: f(pt.linalg.lu_factor(m), v),
    "matrix_power": lambda f, m, v: [f(m, 3), f(m, -1)],
    "moveaxis": lambda f, m, v: f(m[:, :2, None] * v, 0, 2),
    "pack": lambda f, m, v: f(m, v)[0],
    "pad": lambda f, m, v: [f(m, 1), f(v, 2, mode="edge"), f(v, 1, mode="wrap")],
    "permute_row_elements": lambda f, m, v: f(m, [2, 0, 1]),
    "pivot_to_permutation": lambda f, m, v: f(pt.linalg.lu_factor(m[::-1])[1]),
    "polygamma": lambda f, m, v: f(2, m),
    "repeat": lambda f, m, v: [f(m, 2, axis=1), f(v, np.array([0, 2, 3]))],
    "reshape": lambda f, m, v: f(m.T, (1, -1)),
    "roll": lambda f, m, v: f(m, 1, axis=1),
    "searchsorted": lambda f, m, v: [f(v.sort(), m), f(np.sort(V), m, side="right")],
    "set_subtensor": lambda f, m, v: [f(m[[2, 0, 1], 1], v), f(m[np.eye(3) > 0], v)],
    "shape_padaxis": lambda f, m, v: f(m, 1),
    "specify_shape": lambda f, m, v: f(m, (3, 3)),
    "split": lambda f, m, v: f(m, [1, 2], n_splits=2, axis=1),
    "split_dims": lambda f, m, v: f(m.ravel(), shape=(3, 3), axis=0),
    "swapaxes": lambda f, m, v: f(m, 0, 1),
    "take": lambda f, m, v: [f(m, [[0, 2], [1, 1]], axis=1), f(m, v.argmax(), axis=1)],
    "take_along_axis": lambda f, m, v: f(m, m.argsort(axis=0), axis=0),
    "tensorinv": lambda f, m, v: f(m, ind=1),
    "tensorsolve": lambda f, m, v: f(m, v),
    "tile": lambda f, m, v: f(v, (2, 2)),
    "unravel_index": lambda f, m, v: f(m.argmax(), (3, 3)),
    "vectorize": lambda f, m, v: f(lambda x: x[::-1].cumsum(), signature="(n)->(n)")(m),
    **dict.fromkeys(["bitwise_not", "invert"], lambda f, m, v: f(m > 0.5)),
    **dict.fromkeys(
        ["concatenate", "stack", "concat_with_broadcast"], lambda f, m, v: f([m, m**2], 1)
    ),
    **dict.fromkeys(
        ["and_", "bitwise_and", "or_", "bitwise_or", "xor", "bitwise_xor"],
        lambda f, m, v: f(m > 0.5, v > 0.3),
    ),
    **dict.fromkeys(["cholesky", "eigvalsh", "sqrtm"], lambda f, m, v: f(m @ m.T + pt.diag(3 * v))),
}
NOT_OF_REAL_TENSORS = """
    bartlett col constant empty empty_like eye matrix ones row scalar tensor tensor3 tensor4
    tensor5 tensor6 tensor7 tri tril_indices triu_indices vector zeros get_normalized_batch_axes
    is_flat get_scalar_constant_value get_underlying_scalar_constant_value get_vector_length
    make_slice normalize_reduce_axis ravel_multi_index resolve_float_dtypes scalar_from_tensor
    singledispatch slice_at_axis tensor_from_scalar transfer unpack values_eq_approx_always_true
    vectorize_softmax_node complex complex_from_polar eig tridiagonal_lu_solve
"""


def fitting_arguments(function):
    """Yield each of the usual lists of arguments that a function accepts."""
    for values in (MATRICES, VECTORS):
        for count in range(1, len(values) + 1):
            inputs = [pt.tensor(shape=value.shape) for value in values[:count]]
            try:
                outputs = function(*inputs)
                outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
                if inputs[0] in set(ancestors(outputs)):
                    yield values[:count]
                    break
            except Exception:
                continue


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - set(NOT_OF_REAL_TENSORS.split())))
def test_function(name):
    function = FUNCTIONS[name]
    if name in CALLS:
        check_function(lambda m, v: CALLS[name](function, m, v), M, V)
    else:
        values = next(fitting_arguments(function), None)
        assert values is not None, f"Add {name} to CALLS."
        check_function(function, *values)


UNARY = [
    *(pt.neg, pt.sqr, pt.tanh, pt.sigmoid, pt.softplus, pt.erf, pt.sin, pt.transpose),
    lambda x: pt.exp(x / 2),
    lambda x: pt.log(pt.sigmoid(x)),
    lambda x: pt.log1p(-pt.sigmoid(x)),
    lambda x: pt.log(2 + 2 * pt.exp(x)),
    lambda x: pt.log(pt.erfc(x / 3) / 2),
    lambda x: 1 / (1 + pt.exp(-x)),
    lambda x: pt.exp(x) / (1 + pt.exp(x)),
    lambda x: pt.log(pt.special.softmax(x, axis=0)[::-1]),
    lambda x: pt.log((1 - pt.sigmoid(x))[[1, 1, 0]]),
    lambda x: pt.gammaln(pt.exp(x[0, 0]) + np.arange(9).reshape(3, 3) % 2),
    lambda x: (1 + x**2) ** -1.5,
    lambda x: -(3 * x) / -7,
    lambda x: x.cumsum(axis=1),
    lambda x: x - pt.logsumexp(x, axis=1, keepdims=True),
    lambda x: pt.broadcast_to(x.prod(axis=0), (3, 3)),
    lambda x: pt.inc_subtensor(x[[0, 0]], x[1:]),
    lambda x: pt.linalg.cholesky(x @ x.T + np.eye(3)),
    lambda x: pt.switch(np.eye(3), 2 * pt.tanh(x), pt.tanh(-x)),
]
BINARY = [
    *(pt.add, pt.sub, pt.mul, pt.matmul, pt.logaddexp),
    lambda x, y: x / (1 + y**2),
    lambda x, y: x * y[0],
    lambda x, y: x + y.mean(),
    lambda x, y: pt.sigmoid(x) ** pt.tanh(y),
    lambda x, y: pt.special.xlogy(x, pt.sigmoid(y)),
    lambda x, y: pt.concatenate([x[:1], y[1:]]),
    lambda x, y: pt.linalg.solve(x @ x.T + np.eye(3), y),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_composition(seed):
    rng = np.random.default_rng(seed)
    with pm.Model() as model:
        pool = [pm.Normal("a", M), pm.Normal("b", V) * M]
        for _ in range(7):
            if rng.random() < 0.6:
                pool.append(UNARY[rng.integers(len(UNARY))](pool[-1]))
            else:
                other = pool[rng.integers(len(pool))]
                pool.append(BINARY[rng.integers(len(BINARY))](pool[-1], other))
        pm.Normal("y", pm.Deterministic("mu", pt.arcsinh(pool[-1])), observed=M)
    check_model(model, spreads=(0.1, 0.4), gradient="only ours")
