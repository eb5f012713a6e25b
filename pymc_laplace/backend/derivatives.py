"""Differentiate a graph in reverse mode, for `Program` to evaluate.

This is `pytensor.grad` with its own rules for the commonest ops, which are several times quicker
to build, and for those whose derivatives in PyTensor cannot be batched. Any other op supplies its
own `pullback`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, NullType
from pytensor.graph import Apply
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor import special
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.math import Dot, Prod, Sum
from pytensor.tensor.type import DenseTensorType

from pymc_laplace.backend import scalar_rules as scalar
from pymc_laplace.backend.gaussian import GaussianDensity, gaussian_slope
from pymc_laplace.compat import building_graphs


class NoDerivativeError(Exception):
    """A derivative does not exist, or would take longer to build than differences take to run."""


def gradients(cost: Any, wrt: Sequence[Any]) -> list[Any]:
    """Differentiate a scalar, with zeros for whatever it does not depend on.

    Raises
    ------
    NoDerivativeError
        If an op on the way has no derivative, or is itself the gradient of a loop.
    """
    nodes, varying = [], set(wrt)
    for node in toposort([cost]):
        if not varying.isdisjoint(node.inputs):
            varying.update(v for v in node.outputs if getattr(v.type, "dtype", "")[:5] == "float")
            nodes.append(node)
    terms = defaultdict(list, {cost: [pt.constant(np.float64(1))]} if cost in varying else {})
    with building_graphs():
        for node in reversed(nodes):
            wanted = [i for i, variable in enumerate(node.inputs) if variable in varying]
            try:
                cotangents = [_total(terms, output) for output in node.outputs]
                if any(g is not None for g in cotangents):
                    for i, term in zip(wanted, _pull_back(node, cotangents, wanted), strict=True):
                        terms[node.inputs[i]] += [] if term is None else [term]
            except Exception as error:  # ops signal a missing derivative with many types
                raise NoDerivativeError(f"{node.op} has no derivative: {error}") from error
        totals = [_total(terms, variable) for variable in wrt]
        return [v.zeros_like() if g is None else g for v, g in zip(wrt, totals, strict=True)]


def _total(terms: dict, variable: Any) -> Any:
    parts = terms.get(variable)
    if parts and len(parts) > 1:
        dense = isinstance(variable.type, DenseTensorType)
        parts[:] = [scalar.add(*parts) if dense else reduce(add, parts)]
    return parts[0] if parts else None


def _pull_back(node: Any, cotangents: list[Any], wanted: list[int]) -> list[Any]:
    op, inputs, (g, *_), output = node.op, node.inputs, cotangents, node.outputs[0]
    if type(op) is Elemwise and (rule := scalar.RULES.get(type(op.scalar_op))):
        return [_unbroadcast(rule(i, g, output, *inputs), inputs[i], output) for i in wanted]
    core = op.core_op if type(op) is Blockwise else op
    if rule := _RULES.get(type(core)):
        return [rule(core, i, g, output, *inputs) for i in wanted]
    if isinstance(op, Scan) and op.info.n_mit_mot:
        raise NotImplementedError("a loop is differentiated only once")
    given = [
        DisconnectedType()() if g is None else _typed_like(g, variable)
        for g, variable in zip(cotangents, node.outputs, strict=True)
    ]
    found = op.pullback(inputs, node.outputs, given)
    for i in wanted:
        if isinstance(found[i].type, NullType):
            raise NotImplementedError(found[i].type.why_null)
    return [None if isinstance(found[i].type, DisconnectedType) else found[i] for i in wanted]


def _typed_like(g: Any, variable: Any) -> Any:
    if not isinstance(variable.type, DenseTensorType) or g.type == variable.type:
        return g
    return pt.specify_shape(g.astype(variable.type.dtype), variable.type.shape)


def _unbroadcast(g: Any, variable: Any, output: Any) -> Any:
    """Sum a cotangent over the axes along which its variable was broadcast."""
    if g is None or variable.type.shape == output.type.shape:
        return g
    pairs = zip(variable.type.shape, output.type.shape, strict=False)
    axes = [axis for axis, (own, full) in enumerate(pairs) if own == 1 and full != 1]
    if not axes:
        return g
    kept = tuple(size for axis, size in enumerate(g.type.shape) if axis not in axes)
    total = Apply(Sum(axes, "float64", "float64"), [g], [pt.TensorType("float64", kept)()]).out
    return _restore(total, axes, variable)


def _restore(reduced: Any, axes: Sequence[int] | None, like: Any) -> Any:
    """Put back the axes that a reduction took away, with length one."""
    rest = iter(range(like.ndim))
    order = ["x" if axes is None or axis in axes else next(rest) for axis in range(like.ndim)]
    return reduced.dimshuffle(order)


def _sum(op: Any, i: int, g: Any, z: Any, x: Any) -> Any:
    return scalar.build(pt.second, x, _restore(g, op.axis, x))


def _product(op: Any, i: int, g: Any, z: Any, x: Any) -> Any:
    zero = pt.eq(x, 0)
    safe = x + zero
    others_are_nonzero = pt.eq(zero.sum(op.axis, keepdims=True), zero)
    return _restore(g * op(safe), op.axis, x) / safe * others_are_nonzero


def _log_sum_exp(op: Any, i: int, g: Any, z: Any, x: Any) -> Any:
    return scalar.mul(_restore(g, op.axis, x), scalar.exp(scalar.sub(x, _restore(z, op.axis, x))))


def _log_add_exp(op: Any, i: int, g: Any, z: Any, *terms: Any) -> Any:
    slope = g * pt.exp(terms[i] - z)
    slope = slope.sum(tuple(range(z.ndim - terms[i].ndim)))
    return _unbroadcast(slope, terms[i], slope)


def _dot(op: Any, i: int, g: Any, z: Any, a: Any, b: Any) -> Any:
    left, right = (a.mT, g) if i else (g, b.mT)
    slope = op(left, right) if z.ndim == 2 else pt.matmul(left, right)
    return _unbroadcast(slope, b if i else a, slope)


def _cholesky(op: Any, i: int, g: Any, factor: Any, a: Any) -> Any:
    """Follow Murray (2016), "Differentiation of the Cholesky decomposition"."""
    if not op.lower:
        factor, g = factor.mT, g.mT
    order = a.type.shape[-1] or a.shape[-1]
    halved = pt.tri(order, dtype="float64") - 0.5 * pt.eye(order, dtype="float64")

    def solve(b: Any) -> Any:
        return pt.linalg.solve_triangular(factor.mT, b, lower=False, b_ndim=2)

    s = solve(solve((halved * (factor.mT @ g)).mT).mT)
    return (s + s.mT) * (halved if op.lower else halved.T)


_RULES: dict[type, Callable] = {
    Cholesky: _cholesky,
    Dot: _dot,
    GaussianDensity: gaussian_slope,
    Prod: _product,
    Sum: _sum,
    special.LogAddExp: _log_add_exp,
    special.LogSumExp: _log_sum_exp,
}
