"""Read and copy PyTensor graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

#: The ops that only copy elements of their first input.
MOVES = (AdvancedSubtensor, Alloc, DimShuffle, Reshape, SpecifyShape, Subtensor)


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
        key = (node.op, *map(_identity, inputs))
        if key not in seen:
            fresh = node.clone_with_new_inputs(inputs, strict=False)
            seen[key] = [rule(variable) for variable in fresh.outputs]
        for old, new in zip(node.outputs, seen[key], strict=True):
            replaced.setdefault(old, new)
    return [replaced.get(variable, variable) for variable in outputs]


def _identity(variable: Any) -> Any:
    if isinstance(variable, Constant) and isinstance(variable.data, np.ndarray | np.generic):
        return (variable.type, variable.data.tobytes()) if variable.data.size < 100 else variable
    return variable


def number(variable: Any) -> float | None:
    """Return the one number that fills a variable, if the graph shows that there is one."""
    while isinstance(op_of(variable), Alloc | DimShuffle):
        variable = variable.owner.inputs[0]
    if isinstance(variable, Constant) and np.size(variable.data):
        values = np.ravel(variable.data)
        return float(values[0]) if values.size == 1 or (values == values[0]).all() else None
    return None


def affine(variable: Any) -> tuple[float, float, Any]:
    """Write a variable as shift + factor * base, up to broadcasting, with two plain numbers."""
    op = op_of(variable)
    if not isinstance(op, ps.Add | ps.Sub | ps.Mul | ps.Neg | ps.TrueDiv):
        return 0.0, 1.0, variable
    numbers = [number(v) for v in variable.owner.inputs]
    others = [n for n in numbers if n is not None]
    if numbers.count(None) != 1 or not np.isfinite(others).all():
        return 0.0, 1.0, variable
    at = numbers.index(None)
    if not variable.owner.inputs[at].type.dtype.startswith("float"):
        return 0.0, 1.0, variable  # integers wrap around
    shift, factor, base = affine(variable.owner.inputs[at])
    if isinstance(op, ps.Add):
        return shift + sum(others), factor, base
    if isinstance(op, ps.Sub):
        return (others[0] - shift, -factor, base) if at else (shift - others[0], factor, base)
    if isinstance(op, ps.TrueDiv) and (at or not others[0]):
        return 0.0, 1.0, variable
    scale = -1.0 if isinstance(op, ps.Neg) else float(np.prod(others))
    scale = 1 / scale if isinstance(op, ps.TrueDiv) else scale
    return shift * scale, factor * scale, base
