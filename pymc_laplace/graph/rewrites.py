"""Prepare a log-density graph for differentiation: static shapes, stable tails, cheap checks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile import SharedVariable
from pytensor.compile.builders import SymbolicOp
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Constant
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import special
from pytensor.tensor.basic import Alloc, ARange, Join, MakeVector, ScalarFromTensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.math import All, Dot, Sum
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import Subtensor
from scipy import sparse

from pymc_laplace.backend.elementwise import LogNdtr
from pymc_laplace.backend.gaussian import GaussianDensity
from pymc_laplace.backend.kernels import SCATTERING, SPARSE_PRODUCTS
from pymc_laplace.backend.lazy import LazyRows
from pymc_laplace.backend.tracing import evaluate
from pymc_laplace.graph import checks
from pymc_laplace.graph.patterns import MOVES, affine, number, op_of, rebuild
from pymc_laplace.graph.stability import stable_form

__all__ = ["fold", "freeze", "op_of", "rebuild", "stabilise"]

# Larger arrays are hidden from PyTensor's rewrites, which would hash and copy them.
_SMALL_CONSTANT = 32
_INFERRED = (ARange, Repeat, Reshape)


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
    return rebuild(outputs, replaced, _simplify)


def _simplify(variable: Any) -> Any:
    folded = fold(variable)
    if folded.owner is None or (folded is not variable and folded.owner.op != variable.owner.op):
        return folded
    new = stable_form(folded)
    return _typed_like(checks.settled(folded) if new is None else new, folded)


def _typed_like(new: Any, old: Any) -> Any:
    """Give a replacement the shape and dtype of what it replaces, or keep the latter."""
    if new is None or new.type == old.type:
        return old if new is None else new
    new = new.astype(old.type.dtype)
    if new.type.shape == old.type.shape:
        return new
    return old if None in old.type.shape else pt.alloc(new, *old.type.shape)


def stabilise(terms: Sequence[Any], parameters: Sequence[Any]) -> list[Any]:
    """Rewrite frozen log-density terms to be stable, and cheap to evaluate row by row.

    The sum of each term stays the same, inside and outside the support, but for one case: it is NaN
    where a log-gamma function's argument is so large that only rounding error would be left.
    """
    terms = list(terms)
    if intricate := [i for i, term in enumerate(terms) if not _is_plain(term, parameters)]:
        # PyTensor rewrites in place, and the terms share nodes with other graphs.
        rewritten = rewrite_pregrad(rebuild([terms[i] for i in intricate], {}))
        for i, term in zip(intricate, rebuild(rewritten, {}, _simplify), strict=True):
            terms[i] = term
    outer, varying, replaced = checks.outer_checks(terms), set(parameters), dict[Any, Any]()
    for node in toposort(terms):
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        inputs, old = [replaced.get(v, v) for v in node.inputs], node.outputs[0]
        new = None
        if checks.is_check(node.op):
            new = checks.guard(inputs[0], inputs[1:], by_row=old in outer)
        elif isinstance(op_of(old), ps.Switch) and node.inputs[0] not in varying:
            new = _share_branches(*inputs) if old in varying else None
        elif isinstance(op_of(old), ps.GammaLn) and old in varying:
            new = pt.gammaln(pt.switch(inputs[0] < _LARGEST_GAMMA, inputs[0], np.nan))
        if new is not None and new.type.shape == old.type.shape:
            replaced[old] = _typed_like(new, old)
        elif inputs != node.inputs:
            fresh = node.clone_with_new_inputs(inputs, strict=False)
            replaced.update(zip(node.outputs, fresh.outputs, strict=True))
    return [replaced.get(term, term) for term in terms]


# Here one rounding error of a log-gamma function is 0.004. Further out, differences of two are
# noise that can be far above the posterior's true mode.
_LARGEST_GAMMA = 1e12
_BOUNDED = (ps.Exp, ps.Sigmoid, ps.Erf, ps.Erfc, special.Softmax)
_PLAIN = (
    *(*MOVES, *SPARSE_PRODUCTS, All, CheckAndRaise, Dot, Join, MakeVector, ScalarFromTensor, Sum),
    *(ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Neg, ps.Reciprocal, ps.Sqr, ps.Sqrt, ps.Pow, ps.Abs),
    *(ps.Exp, ps.Log, ps.Log1p, ps.Sigmoid, ps.Softplus, ps.GammaLn, ps.Cast, ps.Switch, LogNdtr),
    *(ps.Sin, ps.Cos, ps.Tanh, ps.Maximum, ps.Minimum, ps.Clip, ps.Second, CumOp, *SCATTERING),
    GaussianDensity,
    *(special.LogSoftmax, special.Softmax, special.XLogY, special.XLog1PY),
)


def _is_plain(term: Any, parameters: Sequence[Any]) -> bool:
    """Tell whether PyTensor's stabilising rewrites, which are slow, would find nothing to do.

    They act on matrix algebra, on special functions, and on sums, ratios and logs of exponentials.
    """
    varying, exponential = set(parameters), set()
    for node in toposort([term]):
        output = node.outputs[0]
        if varying.isdisjoint(node.inputs) or getattr(output.type, "dtype", None) == "bool":
            continue
        varying.update(node.outputs)
        op, marked = op_of(output), [v for v in node.inputs if v in exponential]
        if not isinstance(op, _PLAIN) or (marked and _may_be_unstable(output, marked)):
            return False
        if marked or isinstance(op, _BOUNDED):
            exponential.add(output)
    return True


def _may_be_unstable(variable: Any, exponentials: list[Any]) -> bool:
    op, last = op_of(variable), variable.owner.inputs[-1]
    if isinstance(op, ps.Log | ps.Log1p | special.XLogY | special.XLog1PY):
        return last in exponentials
    if isinstance(op, ps.Add | ps.Sub):
        shift, factor, base = affine(variable)
        return shift == -factor and isinstance(op_of(base), _BOUNDED)
    if len(exponentials) < 2:
        return False
    if isinstance(op, ps.TrueDiv):
        while isinstance(op_of(last), MOVES):
            last = last.owner.inputs[0]
        return isinstance(op_of(last), ps.Add | ps.Sub | Sum)
    return isinstance(op, ps.Mul) and any(isinstance(op_of(v), ps.Sigmoid) for v in exponentials)


def fold(variable: Any) -> Any:
    """Replace static shapes, and small arithmetic on constants, by their values."""
    node = variable.owner
    if node is None or not node.inputs:
        return variable
    op, first, scalar_op = node.op, node.inputs[0], op_of(variable)
    # Ops such as `zero_grad` go too: the fit needs the true derivatives of the density.
    if isinstance(scalar_op, ViewOp | ps.Identity):
        return first
    if isinstance(op, (SymbolicOp, *SPARSE_PRODUCTS)):
        return _with_static_shape(variable)
    if type(op) is Blockwise and type(op.core_op) is Dot and variable.ndim == 2:
        return op.core_op(*node.inputs)
    if isinstance(op, Shape | Shape_i) and None not in first.type.shape:
        shape = np.array(first.type.shape, dtype="int64")
        return pt.constant(shape[op.i] if isinstance(op, Shape_i) else shape)
    if isinstance(op, Alloc | SpecifyShape) and None not in first.type.shape:
        return first if first.type == variable.type else variable
    if isinstance(op, CheckAndRaise) and all(map(_holds, node.inputs[1:])):
        return first
    if isinstance(op, Elemwise) and node.nout == 1:
        return _fold_elementwise(variable)
    foldable = isinstance(op, CAReduce | DimShuffle | MakeVector | Subtensor)
    if foldable and all(isinstance(v, Constant) for v in node.inputs):
        return _evaluated(variable)
    return _with_static_shape(variable) if isinstance(op, _INFERRED) else variable


def _holds(condition: Any) -> bool:
    wrapped = isinstance(op_of(condition), ScalarFromTensor)
    return bool(number(condition.owner.inputs[0] if wrapped else condition))


def _evaluated(variable: Any) -> Any:
    op, first = variable.owner.op, variable.owner.inputs[0]
    if isinstance(op, DimShuffle) and op.is_left_expand_dims:  # most of the calls
        value = np.reshape(first.data, variable.type.shape)
    else:
        value = evaluate([variable], {})[0].astype(variable.type.dtype)
    return pt.TensorConstant(pt.TensorType(variable.type.dtype, value.shape), value)


def _fold_elementwise(variable: Any) -> Any:
    op, inputs = op_of(variable), variable.owner.inputs
    if all(isinstance(v, Constant) for v in inputs):
        return _evaluated(variable)
    if isinstance(op, ps.Second):
        return _typed_like(inputs[1], variable)
    numbers = [number(v) for v in inputs]
    if isinstance(op, ps.Switch) and numbers[0] is not None:
        return _typed_like(inputs[1 if numbers[0] else 2], variable)
    if None not in numbers:
        scalars = [
            pt.constant(np.array(n, v.type.dtype)) for n, v in zip(numbers, inputs, strict=True)
        ]
        return _typed_like(_evaluated(variable.owner.op(*scalars)), variable)
    return variable


def _with_static_shape(variable: Any) -> Any:
    """Give the inputs' static shapes to the result of an op that does not pass them on."""
    op, inputs = variable.owner.op, variable.owner.inputs
    tensors = all(hasattr(v.type, "shape") for v in (variable, *inputs))
    if variable.owner.nout > 1 or not tensors or None not in variable.type.shape:
        return variable
    if isinstance(op, SymbolicOp):
        shape = op.build_inner_graph(*inputs)[0].type.shape
    elif isinstance(op, SPARSE_PRODUCTS):
        shape = inputs[0].type.shape[:-1] + inputs[1].type.shape[1:]
    elif isinstance(op, _INFERRED) and all(isinstance(v, Constant) for v in inputs[1:]):
        shape = _inferred_shape(op, *inputs)
    else:
        return variable
    if shape is None or len(shape) != variable.type.ndim:
        return variable
    return Apply(op, inputs, [variable.type.clone(shape=shape)()]).out


def _inferred_shape(op: Any, first: Any, *others: Any) -> tuple | None:
    values = [v.data for v in others]
    if isinstance(op, ARange):
        integers = isinstance(first, Constant) and op.dtype.startswith("int")
        return (len(range(*map(int, [first.data, *values]))),) if integers else None
    if None in first.type.shape:
        return None
    if isinstance(op, Reshape):
        return np.broadcast_to(0, first.type.shape).reshape(*values).shape
    shape = list(first.type.shape)
    shape[op.axis] = int(np.broadcast_to(values[0], shape[op.axis]).sum())
    return tuple(shape)


def _share_branches(condition: Any, yes: Any, no: Any) -> Any:
    """Turn switch(y, f(a x), f(b x)) into f(switch(y, a, b) x): one evaluation of f, not two."""
    (yes_shift, yes_factor, yes), (no_shift, no_factor, no) = affine(yes), affine(no)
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
