"""Prepare a log-density graph for differentiation: static shapes, stable tails, cheap checks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile import SharedVariable
from pytensor.compile.builders import SymbolicOp
from pytensor.graph import Apply, Constant
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import special
from pytensor.tensor.basic import Alloc, MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All, Sum
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import Subtensor
from scipy import sparse

from pymc_laplace.backend.elementwise import log_ndtr
from pymc_laplace.backend.kernels import SPARSE_PRODUCTS
from pymc_laplace.backend.lazy import LazyRows
from pymc_laplace.backend.special import LogNormalCdf
from pymc_laplace.backend.tracing import evaluate

# Larger arrays are hidden from PyTensor's rewrites, which would hash and copy them.
_SMALL_CONSTANT = 32


def op_of(variable: Any) -> Any:
    """Return the op that makes a variable; for an elementwise one, its scalar op."""
    op = variable.owner and variable.owner.op
    return op.scalar_op if isinstance(op, Elemwise) else op


def rebuild(outputs: Sequence[Any], replaced: dict, rule: Callable = lambda v: v) -> list[Any]:
    """Copy a graph from its leaves up, merging equal nodes and passing each through `rule`.

    `replaced` maps old variables to new ones, and grows to hold every variable visited.
    """
    seen: dict[tuple, list] = {}
    for node in toposort(outputs, blockers=list(replaced)):
        inputs = [replaced.get(variable, variable) for variable in node.inputs]
        key = (node.op, *(v.signature() if isinstance(v, Constant) else v for v in inputs))
        if key not in seen:
            fresh = node.clone_with_new_inputs(inputs, strict=False)
            seen[key] = [rule(variable) for variable in fresh.outputs]
        for old, new in zip(node.outputs, seen[key], strict=True):
            replaced.setdefault(old, new)
    return [replaced.get(variable, variable) for variable in outputs]


def freeze(outputs: Sequence[Any], replaced: dict, data: dict) -> list[Any]:
    """Fix the graph's data at its present values and make shapes static.

    Large arrays become placeholders, whose values are added to `data`.
    """
    for leaf in ancestors(outputs, blockers=list(replaced)):
        if leaf not in replaced and isinstance(op_of(leaf), LazyRows):
            replaced[leaf] = leaf.type()
            data[replaced[leaf]] = leaf.owner.op.array
        if leaf in replaced or not isinstance(leaf, SharedVariable | Constant):
            continue
        value = leaf.data if isinstance(leaf, Constant) else leaf.get_value(borrow=True)
        if sparse.issparse(value):
            replaced[leaf] = leaf.type.clone(shape=value.shape)(name=leaf.name)
            data[replaced[leaf]] = value
        elif isinstance(leaf.type, pt.TensorType) and value.size > _SMALL_CONSTANT:
            replaced[leaf] = pt.TensorType(leaf.type.dtype, value.shape)(leaf.name)
            data[replaced[leaf]] = value
        elif isinstance(leaf.type, pt.TensorType) and isinstance(leaf, SharedVariable):
            replaced[leaf] = pt.constant(value.copy(), name=leaf.name)
    return rebuild(outputs, replaced, lambda variable: _stable_log(fold(variable)))


def stabilise(terms: Sequence[Any], parameters: Sequence[Any]) -> list[Any]:
    """Rewrite frozen log-density terms to be stable, and cheap to evaluate row by row."""
    terms = rewrite_pregrad(list(terms))
    varying = set(parameters)

    def varies(variable: Any) -> bool:
        return any(a in varying for a in ancestors([variable], blockers=varying))

    def rule(variable: Any) -> Any:
        op = op_of(variable)
        if isinstance(op, CheckParameterValue):
            return _guard(*variable.owner.inputs)
        if isinstance(op, ps.Switch) and not varies(variable.owner.inputs[0]):
            shared = _share_branches(*variable.owner.inputs)
            return shared if shared is not None and shared.type == variable.type else variable
        return _stable_log(fold(_known_range(_smooth_square(variable))))

    return rebuild(terms, {}, rule)


def fold(variable: Any) -> Any:
    """Replace static shapes, and small arithmetic on constants, by their values."""
    node = variable.owner
    if node is None or not node.inputs:
        return variable
    op, first = node.op, node.inputs[0]
    if isinstance(op, (SymbolicOp, *SPARSE_PRODUCTS)):
        return _with_static_shape(variable)
    if isinstance(op, Shape | Shape_i) and None not in first.type.shape:
        shape = np.array(first.type.shape, dtype="int64")
        return pt.constant(shape[op.i] if isinstance(op, Shape_i) else shape)
    if isinstance(op_of(variable), ps.Second) and None not in variable.type.shape:
        return pt.alloc(node.inputs[1], *variable.type.shape) if first.ndim else node.inputs[1]
    if isinstance(op, Alloc | SpecifyShape) and None not in first.type.shape:
        return first if first.type == variable.type else variable
    foldable = isinstance(op, Elemwise | DimShuffle | MakeVector | Subtensor)
    if foldable and all(isinstance(v, Constant) for v in node.inputs) and len(node.outputs) == 1:
        return pt.constant(evaluate([variable], {})[0].astype(variable.type.dtype))
    return variable


def _with_static_shape(variable: Any) -> Any:
    """Give the inputs' static shapes to the result of an op that does not pass them on."""
    op, inputs = variable.owner.op, variable.owner.inputs
    tensors = all(hasattr(v.type, "shape") for v in (variable, *inputs))
    if variable.owner.nout > 1 or not tensors or None not in variable.type.shape:
        return variable
    if isinstance(op, SymbolicOp):
        shape = op.build_inner_graph(*inputs)[0].type.shape
    else:
        shape = inputs[0].type.shape[:-1] + inputs[1].type.shape[1:]
    return Apply(op, inputs, [variable.type.clone(shape=shape)()]).out


def _number(variable: Any) -> float | None:
    if isinstance(variable, Constant) and np.size(variable.data) == 1:
        return float(np.ravel(variable.data)[0])
    return None


def _affine(variable: Any) -> tuple[float, float, Any]:
    """Write a variable as shift + factor * base, with plain numbers for shift and factor."""
    op = op_of(variable)
    if not isinstance(op, ps.Add | ps.Sub | ps.Mul | ps.Neg | ps.TrueDiv):
        return 0.0, 1.0, variable
    numbers = [_number(v) for v in variable.owner.inputs]
    if numbers.count(None) != 1:
        return 0.0, 1.0, variable
    at, others = numbers.index(None), [n for n in numbers if n is not None]
    shift, factor, base = _affine(variable.owner.inputs[at])
    if isinstance(op, ps.Add):
        return shift + sum(others), factor, base
    if isinstance(op, ps.Sub):
        return (others[0] - shift, -factor, base) if at else (shift - others[0], factor, base)
    if isinstance(op, ps.TrueDiv) and (at or not others[0]):
        return 0.0, 1.0, variable
    scale = -1.0 if isinstance(op, ps.Neg) else float(np.prod(others))
    scale = 1 / scale if isinstance(op, ps.TrueDiv) else scale
    return shift * scale, factor * scale, base


def _as_cdf(variable: Any) -> tuple[float, float, Any, Callable] | None:
    """Write a variable as shift + factor * F(x) for the logistic or normal CDF F.

    Returns shift, factor, x and log F.
    """
    shift, factor, base = _affine(variable)
    op = op_of(base)
    if isinstance(op, ps.Sigmoid):
        return shift, factor, base.owner.inputs[0], lambda x: -pt.softplus(-x)
    if isinstance(op, ps.Erf):
        return shift - factor, 2 * factor, np.sqrt(2) * base.owner.inputs[0], log_ndtr
    if isinstance(op, ps.Erfc):
        return shift, 2 * factor, -np.sqrt(2) * base.owner.inputs[0], log_ndtr
    return None


def _stable_log(variable: Any) -> Any:
    """Take logs of CDFs, and of their complements, without forming the probability."""
    op = op_of(variable)
    if isinstance(op, LogNormalCdf):
        return log_ndtr(*variable.owner.inputs)
    if isinstance(op, special.XLogY | special.XLog1PY):
        weight, argument = variable.owner.inputs
        log = (pt.log if isinstance(op, special.XLogY) else pt.log1p)(argument)
        stable = _stable_log(log)
        return variable if stable is log else weight * stable
    if not isinstance(op, ps.Log | ps.Log1p) or not (cdf := _as_cdf(variable.owner.inputs[0])):
        return variable
    shift, factor, x, log_cdf = cdf
    shift += isinstance(op, ps.Log1p)
    if shift != max(0, -factor) or not factor:
        return variable
    result = log_cdf(x if factor > 0 else -x)
    return result if abs(factor) == 1 else result + np.log(abs(factor))


def _smooth_square(variable: Any) -> Any:
    """Write |x|², as in a norm, without the kink that makes its curvature zero at zero."""
    op = op_of(variable)
    if isinstance(op, ps.Sqr) or (
        isinstance(op, ps.Pow) and _number(variable.owner.inputs[1]) == 2
    ):
        base = variable.owner.inputs[0]
        if isinstance(op_of(base), ps.Abs):
            return pt.sqr(base.owner.inputs[0]).astype(variable.type.dtype)
    return variable


def _share_branches(condition: Any, yes: Any, no: Any) -> Any:
    """Turn switch(y, f(a x), f(b x)) into f(switch(y, a, b) x): one evaluation of f, not two."""
    (yes_shift, yes_factor, yes), (no_shift, no_factor, no) = _affine(yes), _affine(no)
    if yes_shift or no_shift:
        return None
    base = yes
    if yes is not no:
        if op_of(yes) != op_of(no) or not isinstance(op_of(yes), ps.UnaryScalarOp):
            return None
        inner = _share_branches(condition, *yes.owner.inputs, *no.owner.inputs)
        if inner is None:
            return None
        base = yes.owner.op(inner)
    factors = np.float64(yes_factor), np.float64(no_factor)
    return base * (factors[0] if yes_factor == no_factor else pt.switch(condition, *factors))


def _filled(value: Any, like: Any) -> Any:
    if None in like.type.shape:
        return like
    return pt.alloc(np.asarray(value, dtype=like.type.dtype), *like.type.shape)


def _known_range(variable: Any) -> Any:
    """Settle the checks that a probability passes by construction."""
    op = op_of(variable)
    if isinstance(op, Sum):
        summed = op_of(variable.owner.inputs[0])
        if isinstance(summed, special.Softmax) and summed.axis == op.axis:
            return _filled(1, variable)
    if isinstance(op, ps.GE | ps.LE) and (bound := _number(variable.owner.inputs[1])) is not None:
        checked = variable.owner.inputs[0]
        if isinstance(op_of(checked), special.Softmax):
            ends = (0.0, 1.0)
        elif isinstance(op_of(checked), ps.Exp):
            ends = (0.0, np.inf)
        elif cdf := _as_cdf(checked):
            ends = (cdf[0], cdf[0] + cdf[1])
        else:
            return variable
        if min(ends) >= bound if isinstance(op, ps.GE) else max(ends) <= bound:
            return _filled(True, variable)
    return variable


def _conditions(condition: Any) -> list[Any]:
    op = op_of(condition)
    if isinstance(op, ScalarFromTensor | MakeVector) or (isinstance(op, All) and op.axis is None):
        return [part for inner in condition.owner.inputs for part in _conditions(inner)]
    return [condition]


def _guard(value: Any, *checks: Any) -> Any:
    """Give -inf where a parameter is invalid, row by row where the check has the value's rows."""
    for condition in map(pt.as_tensor, (part for check in checks for part in _conditions(check))):
        leaves = (v for v in ancestors([condition]) if v.owner is None)
        if all(isinstance(v, Constant) for v in leaves) and evaluate([condition], {})[0].all():
            continue
        leading = zip(condition.type.shape, value.type.shape, strict=False)
        aligned = condition.ndim >= value.ndim and all(c in (1, v) and c for c, v in leading)
        extra = tuple(range(value.ndim if aligned else 0, condition.ndim))
        value = pt.switch(condition.all(axis=extra) if extra else condition, value, -np.inf)
    return value
