"""A record of NumPy calls, which simplifies elementwise arithmetic as it is written."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, reduce
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
from pytensor.tensor.elemwise import Elemwise

from pymc_laplace.backend import elementwise
from pymc_laplace.backend.schedule import needed_calls
from pymc_laplace.backend.slots import (
    Kernel,
    Slot,
    batch_shape,
    batched,
    constant,
    expanded,
    working_dtype,
)

_LARGE = 10_000


def _broadcast_kernel(source: Slot, core: tuple[int, ...], batch_ndim: int) -> Kernel:
    if (ones := len(core) - len(source.shape)) and core == (1,) * ones + source.shape:
        return Kernel(itemgetter((None,) * ones), moves=True, cost=0, calls=0.3)

    def apply(x: np.ndarray) -> np.ndarray:
        return expanded(x, (*core, *x.shape[x.ndim - batch_ndim :]))

    return Kernel(apply, moves=True, cost=0, calls=3)


_dtype = cache(np.dtype)
_common_shape = lru_cache(1024)(np.broadcast_shapes)


def number(slot: Slot) -> float | None:
    """Return the one value that fills a constant, if there is one."""
    if slot.varies or not slot.size:
        return None
    first = slot.value.flat[0]
    same = slot.size == 1 or (first == slot.value.flat[-1] and (slot.value == first).all())
    return first.item() if same else None


class Tape:
    """Runs each call on example values, and records it unless its arguments are constant.

    With `sketching`, a large result that varies has the right shape and type but not the right
    values, which saves most of the time and memory of tracing a wide graph.
    """

    def __init__(self, batch_ndim: int, sketching: bool = False) -> None:
        self.batch_ndim = batch_ndim
        self.calls: list[Slot] = []
        self._seen: dict[tuple, Any] = {}
        self._sources: dict[Slot, Slot] = {}
        self._sketching, self._sketches = sketching, set[Slot]()

    def call(
        self, kernel: Kernel, arguments: Sequence[Slot], op: Any = None, exact: bool = False
    ) -> Slot:
        """Apply a kernel. An `exact` one is never sketched."""
        arrays = [batched(slot, self.batch_ndim) for slot in arguments]
        varies = any(slot.varies for slot in arguments)
        sketched = not self._sketches.isdisjoint(arguments)
        if self._sketching and varies and not exact and max(s.size for s in arguments) > _LARGE:
            value, sketched = self._sketch(kernel.function, arrays, op is Elemwise), True
        else:
            value = kernel.function(*arrays)
        if not varies:
            core = (...,) + (0,) * self.batch_ndim
            return constant([v[core] for v in value] if isinstance(value, list) else value[core])
        shape = () if isinstance(value, list) else value.shape[: value.ndim - self.batch_ndim]
        self.calls.append(Slot(value, shape, True, kernel, arguments, op))
        if sketched:
            self._sketches.add(self.calls[-1])
        return self.calls[-1]

    def _sketch(self, function: Callable, arrays: list[Any], elementwise: bool) -> Any:
        ndim, dense = self.batch_ndim, [a for a in arrays if isinstance(a, np.ndarray)]
        if elementwise:
            first = function(*(a[(slice(1),) * a.ndim] for a in arrays))
            return np.broadcast_to(first, np.broadcast_shapes(*(a.shape for a in arrays)))

        def hollow(a: np.ndarray) -> np.ndarray:
            shape = a.shape[: a.ndim - ndim] + batch_shape(dense, ndim)
            return np.broadcast_to(a[(slice(1),) * a.ndim].copy(), shape)

        one: Any = (..., *[slice(1)] * ndim)
        value = function(*(a[one] if isinstance(a, np.ndarray) else a for a in arrays))
        return [hollow(part) for part in value] if isinstance(value, list) else hollow(value)

    def fill_in(self, slots: Sequence[Slot]) -> None:
        """Give slots their true values, for an op that might fail on others."""
        for call in needed_calls(self.calls, slots) if self._sketches.intersection(slots) else ():
            if call in self._sketches and call.kernel:
                call.value = call.kernel.function(
                    *(batched(s, self.batch_ndim) for s in call.arguments)
                )
                self._sketches.remove(call)

    def parts(self, result: Slot) -> list[Slot]:
        """Give each output of a call its own slot."""
        if not isinstance(result.value, list):
            return [result]
        if not result.varies:
            return [constant(part) for part in result.value]
        picks = [Kernel(itemgetter(i), cost=0, calls=0.1) for i in range(len(result.value))]
        return [self.call(pick, [result]) for pick in picks]

    def compact(self, slot: Slot) -> Slot:
        """Undo any broadcasting, so that repeated elements are computed once."""
        if slot not in self._sources and not slot.varies and slot.shape and slot.size:
            if (only := number(slot)) is not None:
                self._sources[slot] = constant(np.asarray(only, slot.value.dtype))
            elif 0 in slot.value.strides:
                firsts = tuple(slice(None if stride else 1) for stride in slot.value.strides)
                self._sources[slot] = constant(slot.value[firsts])
            else:
                self._sources[slot] = slot
        return self._sources.get(slot, slot)

    def broadcast(self, slot: Slot, *shapes: tuple[int, ...]) -> Slot:
        """Broadcast a slot against shapes."""
        if shapes.count(slot.shape) == len(shapes):
            return slot
        shape = _common_shape(slot.shape, *shapes)
        key = ("broadcast", source := self.compact(slot), shape)
        if shape != slot.shape and key not in self._seen:
            self._seen[key] = self.call(_broadcast_kernel(source, shape, self.batch_ndim), [source])
            self._sources[self._seen[key]] = source
        return slot if shape == slot.shape else self._seen[key]

    def map(self, function: Callable, *arguments: Slot) -> Slot:
        """Apply an elementwise function; the class `Elemwise` stands as the call's op."""
        sources = [self.compact(slot) for slot in arguments]
        key = (function, *(s if s.varies or s.size != 1 else _signature(s) for s in sources))
        if key not in self._seen:
            self._seen[key] = self._simplified(function, *sources) or self.call(
                elementwise.kernel(function), sources, op=Elemwise
            )
        return self.broadcast(self._seen[key], *(slot.shape for slot in arguments))

    def cast(self, slot: Slot, dtype: str) -> Slot:
        """Convert a slot to the type that a dtype is computed in."""
        dtype = working_dtype(dtype)
        if slot.value.dtype == _dtype(dtype):
            return slot
        return self.map(self._seen.setdefault((dtype,), methodcaller("astype", dtype)), slot)

    def select(self, condition: Slot, yes: Slot, no: Slot) -> Slot:
        """Choose element by element."""
        decided = number(condition)
        if decided is None:
            return self.map(elementwise.where, condition, yes, no)
        return self.broadcast(yes if decided else no, condition.shape, yes.shape, no.shape)

    def combine(self, function: Callable, arguments: Sequence[Slot]) -> Slot:
        """Add or multiply, constants first so that they fold, and then the smallest."""
        terms = sorted(arguments, key=lambda s: self.compact(s).value.size if s.varies else 0)
        return reduce(lambda a, b: self.map(function, a, b), terms)

    def _made_by(self, slot: Slot, function: Callable) -> bool:
        return slot.kernel is not None and slot.kernel.function is function

    def _simplified(self, function: Callable, *arguments: Slot) -> Slot | None:
        """Find a cheaper way to the same floating-point result, up to rounding."""
        first, last = arguments[0], arguments[-1]
        if not (first.varies or last.varies) or not first.value.dtype == last.value.dtype == float:
            return None
        if function is np.negative:
            if self._made_by(first, np.negative):
                return first.arguments[0]
            if self._made_by(first, np.multiply) and not first.arguments[0].varies:
                return self.map(np.multiply, constant(-1.0), first)
        elif function is np.add:
            if number(first) == 0:
                return last
            for a, b in ((first, last), (last, first)):
                if self._made_by(b, np.negative):
                    return self.map(np.subtract, a, b.arguments[0])
        elif function is np.subtract and number(last) == 0:
            return first
        elif function is np.multiply and not first.varies:
            return self._scaled(first, last)
        elif function is np.divide and (
            not first.kernel or isinstance(first.kernel.function, methodcaller)
        ):
            return None  # it may hold whole numbers, whose quotients have to be exact
        elif function is np.divide and not last.varies:
            inverse = self.map(np.reciprocal, last)
            return self.map(np.multiply, inverse, first) if _is_moderate(inverse) else None
        elif function is np.divide and 4 * last.size <= first.size:
            return self.map(np.multiply, self.map(np.reciprocal, last), first)
        elif function is np.power:
            return self._power(first, last)
        elif function in elementwise.TABULATED and self._made_by(first, np.add):
            return self.map(elementwise.TABULATED[function], *first.arguments)
        return None

    def _scaled(self, factor: Slot, slot: Slot) -> Slot | None:
        if number(factor) == 1:
            return slot
        if self._made_by(slot, np.negative):
            return self.map(np.multiply, self.map(np.negative, factor), slot.arguments[0])
        if self._made_by(slot, np.multiply) and not (inner := slot.arguments[0]).varies:
            product = self.map(np.multiply, factor, inner)
            if _is_moderate(product):
                return self.map(np.multiply, product, slot.arguments[1])
        return None

    def _power(self, base: Slot, exponent: Slot) -> Slot | None:
        power = number(exponent)
        if power == 0:
            return constant(1.0)
        if power == 1:
            return base
        if power == 0.5:
            return self.map(np.sqrt, base)
        if power in (-0.5, -1, -2, -3, -4):
            return self.map(np.reciprocal, self.map(np.power, base, constant(-float(power))))
        if power in (2, 4, 6, 8):
            return self.map(np.square, self.map(np.power, base, constant(power / 2)))
        if power in (1.5, 3, 5):
            return self.map(np.multiply, base, self.map(np.power, base, constant(power - 1.0)))
        return None


def _signature(slot: Slot) -> tuple:
    return slot.shape, slot.value.dtype, slot.value.tobytes()


def _is_moderate(slot: Slot) -> bool:
    size = np.abs(slot.value)
    return bool(((size > 1e-100) & (size < 1e100)).all())
