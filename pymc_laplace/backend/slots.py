"""The values of a trace, and the functions that compute them.

A value that varies has batch axes at its end. Axis numbers and indices then mean what they mean in
the graph, and the inner loops run over the batch however small the variables are.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

#: The fixed cost of one NumPy call, in the units of `Kernel.cost`.
CALL_COST = 1000


@dataclass(frozen=True)
class Site:
    """What is known of a node's inputs before they have values."""

    shapes: list[tuple[int, ...]]
    constants: list[Any]  # None where the input varies
    varies: list[bool]
    dtypes: list[str]
    batch_ndim: int


@dataclass(frozen=True)
class Kernel:
    """A function of a node's first `operands` inputs; the others are built into it."""

    function: Callable
    operands: int = 1
    #: Each output element is a copy of one input element.
    moves: bool = False
    #: The part of the output that the second operand lands in, or the axes that are reduced.
    index: tuple | None = None
    #: Work per batch member, in passes over one element (about a nanosecond each). By default,
    #: `passes` over the largest of the operands and the result.
    cost: float | None = None
    passes: float = 1.0
    #: How many NumPy calls it takes, whatever the batch.
    calls: float = 1.0
    #: Elements per batch member of the largest array that it uses inside.
    width: int = 0
    #: The same function, but with 0 * inf taken as 0.
    masked: Callable | None = None


@dataclass(eq=False)
class Slot:
    """One value of a trace: a constant, an input, or the result of a call."""

    value: Any  # has batch axes if it varies
    shape: tuple[int, ...]
    varies: bool
    kernel: Kernel | None = None
    arguments: Sequence["Slot"] = ()
    op: Any = None
    #: Its shape depends on the point, so `value` holds one object for each batch member.
    ragged: bool = False
    #: Why it has no value. This is raised only if the value is needed.
    error: Exception | None = None

    @property
    def size(self) -> int:
        """Count the elements of one batch member."""
        return math.prod(self.shape)

    @property
    def cost(self) -> float:
        """Estimate the call's work per batch member."""
        assert self.kernel is not None
        if self.kernel.cost is not None:
            return self.kernel.cost
        read = [] if self.kernel.moves else [slot.size for slot in self.arguments]
        return self.kernel.passes * max([self.size, *read])


def constant(value: Any) -> Slot:
    """Wrap a value that is the same at every point."""
    if isinstance(value, np.generic | int | float):
        value = np.asarray(value)
    return Slot(value, getattr(value, "shape", ()), varies=False)


def batched(slot: Slot, batch_ndim: int) -> Any:
    """Return a slot's value with batch axes, of length one for a constant."""
    if slot.varies or not isinstance(slot.value, np.ndarray):
        return slot.value
    return slot.value[(...,) + (None,) * batch_ndim]


def batch_shape(arrays: Sequence[np.ndarray], batch_ndim: int) -> tuple[int, ...]:
    """Return the batch axes that arrays broadcast to."""
    shapes = {a.shape[a.ndim - batch_ndim :] for a in arrays}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def expanded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Broadcast an array, skipping NumPy's slow call where nothing changes."""
    return array if array.shape == shape else np.broadcast_to(array, shape)


def working_dtype(dtype: str) -> str:
    """Compute in double precision, whatever the graph was built in."""
    return "float64" if dtype.startswith("float") else dtype
