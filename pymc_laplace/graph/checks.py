"""Make a density's checks of its parameters cheap, without changing what they reject."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph import Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor import special
from pytensor.tensor.basic import Join, MakeVector, ScalarFromTensor
from pytensor.tensor.math import All, Sum

from pymc_laplace.graph.patterns import MOVES, affine, number, op_of
from pymc_laplace.graph.stability import as_cdf


def _range(variable: Any, depth: int = 6) -> tuple[float, float]:
    """Return bounds that a variable keeps by construction."""
    if (only := number(variable)) is not None:
        return only, only
    shift, factor, base = affine(variable)
    op, ends = op_of(base), (-np.inf, np.inf)
    if cdf := as_cdf(variable):
        (shift, factor, *_), ends = cdf, (0.0, 1.0)
    elif isinstance(op, special.Softmax):
        ends = (0.0, 1.0)
    elif isinstance(op, ps.Exp | ps.Softplus):
        ends = (0.0, np.inf)
    elif depth and isinstance(op, MOVES):
        ends = _range(base.owner.inputs[0], depth - 1)
    elif depth and isinstance(op, Join | ps.Add | ps.Mul | ps.TrueDiv):
        inputs = base.owner.inputs
        lows, highs = zip(*(_range(v, depth - 1) for v in inputs), strict=True)
        if isinstance(op, Join):
            ends = (min(lows), max(highs))
        elif min(lows) >= 0:
            share = isinstance(op, ps.TrueDiv) and _is_share(inputs[0], inputs[1], depth)
            ends = (0.0, 1.0 if share or (isinstance(op, ps.Mul) and max(highs) <= 1) else np.inf)
    low, high = sorted(shift + factor * end for end in ends) if factor else (-np.inf, np.inf)
    return low, high


def _is_share(part: Any, whole: Any, depth: int) -> bool:
    terms = whole.owner.inputs if isinstance(op_of(whole), ps.Add) else []
    return part in terms and all(_range(term, depth - 1)[0] >= 0 for term in terms)


def settled(variable: Any) -> Any:
    """Return the value of a sum or comparison that is known by construction, or None."""
    op, inputs = op_of(variable), variable.owner.inputs
    if isinstance(op, Sum):
        summed = op_of(inputs[0])
        if isinstance(summed, special.Softmax) and summed.axis == op.axis:
            return pt.constant(np.float64(1))
        parts = inputs[0].owner.inputs if isinstance(summed, Join) else []
        if len(parts) == 2 and op.axis == (summed.axis,) and _are_complements(parts, summed.axis):
            return pt.constant(np.float64(1))
    if isinstance(op, ps.GE | ps.LE | ps.GT | ps.LT):
        small, large = inputs if isinstance(op, ps.LE | ps.LT) else inputs[::-1]
        weak = isinstance(op, ps.GE | ps.LE)
        if (number(small) is None) != (number(large) is None):
            if weak and _range(small)[1] <= _range(large)[0]:
                return pt.constant(np.True_)
            if not weak and _range(large)[1] <= _range(small)[0]:
                return pt.constant(np.False_)
    return None


def _are_complements(parts: Sequence[Any], axis: int) -> bool:
    a, b = parts
    if a.type.shape[axis] != 1 or b.type.shape[axis] != 1:
        return False
    while isinstance(op_of(a), MOVES) and op_of(a) == op_of(b) and a.owner.nin == 1:
        a, b = a.owner.inputs[0], b.owner.inputs[0]
    (a_shift, a_factor, a_base), (b_shift, b_factor, b_base) = affine(a), affine(b)
    return a_base is b_base and (a_shift + b_shift, a_factor + b_factor) == (1, 0)


def is_check(op: Any) -> bool:
    """Tell whether an op turns invalid parameters into a log density of -inf."""
    return isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf


def outer_checks(terms: Sequence[Any]) -> set:
    """Find the checks for which one element of -inf makes the sum of each term that uses it -inf.

    The others, such as those of a mixture's components, have to reject every element or none.
    """
    inner = set[Any]()
    nodes = list(toposort(terms))
    for node in reversed(nodes):
        op, passed = op_of(node.outputs[0]), []
        if inner.isdisjoint(node.outputs):
            if isinstance(op, ps.Add | ps.Cast | Sum):
                passed = list(range(node.nin))
            elif isinstance(op, ps.Sub) or is_check(op):
                passed = [0]
            elif isinstance(op, ps.Switch):
                passed = [i for i in (1, 2) if number(node.inputs[3 - i]) == -np.inf]
        inner.update(variable for i, variable in enumerate(node.inputs) if i not in passed)
    return {node.outputs[0] for node in nodes if is_check(node.op)} - inner


def _conditions(condition: Any) -> list[Any]:
    op = op_of(condition)
    if isinstance(op, ScalarFromTensor | MakeVector) or (isinstance(op, All) and op.axis is None):
        return [part for inner in condition.owner.inputs for part in _conditions(inner)]
    return [condition]


def guard(value: Any, checks: Sequence[Any], by_row: bool) -> Any:
    """Give -inf where a parameter is invalid: everywhere, or just in the rows that it is in."""
    for condition in map(pt.as_tensor, (part for check in checks for part in _conditions(check))):
        if number(condition) or (isinstance(condition, Constant) and condition.data.all()):
            continue
        leading = zip(condition.type.shape, value.type.shape, strict=False)
        aligned = condition.ndim >= value.ndim and all(c in (1, v) and c for c, v in leading)
        extra = tuple(range(value.ndim if aligned and by_row else 0, condition.ndim))
        value = pt.switch(condition.all(axis=extra) if extra else condition, value, -np.inf)
    return value
