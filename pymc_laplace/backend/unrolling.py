"""Write the step of a small loop as scalar instructions, for the interpreter to run."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import methodcaller
from typing import Any

import numpy as np
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.math import Dot

from pymc_laplace.backend.elementwise import array_function
from pymc_laplace.backend.kernels import SCATTERING
from pymc_laplace.backend.opcodes import LOGICAL, TRANSLATIONS, Opcode, passes
from pymc_laplace.backend.slots import Slot

# Past this many instructions in a step, its arrays are long enough for NumPy.
_MAX_INSTRUCTIONS = 3000
# The time to start an instruction, in the units of `Kernel.cost`.
_DISPATCH = 10


class UnsupportedError(Exception):
    """The step is too large, or makes a call that has no instructions."""


class Unrolled:
    """A step in which every element of every slot has a register.

    Parameters
    ----------
    inputs, results
        The slots that the step reads from memory and writes to it.
    calls
        The calls between them.
    batch_ndim
        How many batch axes their kernels take.
    """

    def __init__(
        self, inputs: Sequence[Slot], results: Sequence[Slot], calls: list[Slot], batch_ndim: int
    ) -> None:
        self._batch_ndim, self._count = batch_ndim, 0
        self._constants: dict[float, int] = {}
        self._emitted: list[np.ndarray] = [np.empty((0, 5), int)]
        slots = [*inputs, *calls]
        if not all(isinstance(s.value, np.ndarray) and s.value.dtype.kind in "fb" for s in slots):
            raise UnsupportedError
        self._registers = {slot: self._allocate(slot.shape) for slot in inputs}
        for call in calls:
            self._registers[call] = self._translate(call, *map(self._of, call.arguments))
        self._inputs, self._results = (
            [self._of(s).ravel() for s in ss] for ss in (inputs, results)
        )
        self._instructions = np.concatenate(self._emitted)
        moved = sum(part.size for part in self._inputs + self._results)
        #: Of one step: the work for each batch member, and the work whatever the batch.
        self.cost = sum(map(passes, self._instructions[:, 0])) + 3 * moved
        self.overhead = _DISPATCH * (len(self._instructions) + moved)

    def _allocate(self, shape: tuple[int, ...]) -> np.ndarray:
        first, self._count = self._count, self._count + math.prod(shape)
        if self._count > _MAX_INSTRUCTIONS:
            raise UnsupportedError
        return np.arange(first, self._count).reshape(shape)

    def _number(self, value: float) -> int:
        if value not in self._constants:
            self._constants[value] = self._allocate(()).item()
        return self._constants[value]

    def _of(self, slot: Slot) -> np.ndarray:
        if slot.varies:
            return self._registers[slot]
        if not isinstance(slot.value, np.ndarray) or slot.size > _MAX_INSTRUCTIONS:
            raise UnsupportedError
        return np.array([self._number(float(v)) for v in slot.value.flat], int).reshape(slot.shape)

    def _emit(self, code: Opcode, *operands: Any) -> np.ndarray:
        """Add an instruction for each element. Operands are registers, or floats."""
        sources = [self._number(x) if isinstance(x, float) else x for x in operands]
        result = self._allocate(np.broadcast_shapes(*map(np.shape, sources)))
        columns = np.broadcast_arrays(int(code), result, *(sources * 3)[:3])
        self._emitted.append(np.stack(columns, axis=-1).reshape(-1, 5))
        return result

    def _translate(self, call: Slot, *operands: np.ndarray) -> np.ndarray:
        assert call.kernel is not None
        kernel, op, add = call.kernel, call.op, partial(self._emit, Opcode.ADD)
        if kernel.moves:
            ones = (1,) * self._batch_ndim
            return kernel.function(*(r.reshape(r.shape + ones) for r in operands)).reshape(
                call.shape
            )
        if op is Elemwise and isinstance(kernel.function, methodcaller):  # a cast
            exact = call.value.dtype == float
            return (
                operands[0] if exact else TRANSLATIONS[np.not_equal](self._emit, operands[0], 0.0)
            )
        if op is Elemwise:
            return self._elementwise(kernel.function, call)(*operands)
        if isinstance(op, CAReduce) and kernel.index and operands[0].size:
            stacked = np.moveaxis(operands[0], kernel.index, range(len(kernel.index)))
            combine = self._elementwise(array_function(op.scalar_op), call)
            return np.asarray(reduce(combine, stacked.reshape(-1, *call.shape)))
        if isinstance(getattr(op, "core_op", op), Dot) and operands[0].size:
            products = self._emit(
                Opcode.MULTIPLY, operands[0][..., None], operands[1][..., None, :, :]
            )
            return reduce(add, np.moveaxis(products, -2, 0))
        if isinstance(op, SCATTERING) and kernel.index and not getattr(op, "ignore_duplicates", 0):
            result = operands[0].flatten()
            places = np.arange(result.size).reshape(call.shape)[kernel.index]
            for place, value in np.broadcast(places, operands[1]):
                result[place] = value if op.set_instead_of_inc else add(result[place], value)
            return result.reshape(call.shape)
        raise UnsupportedError

    def _elementwise(self, function: Any, call: Slot) -> Callable:
        if call.value.dtype == bool and function in (np.add, np.subtract):
            raise UnsupportedError
        logical = all(slot.value.dtype == bool for slot in call.arguments)
        translation = TRANSLATIONS.get(function) or (logical and LOGICAL.get(function))
        if not translation:
            raise UnsupportedError
        return partial(translation, self._emit)

    def __call__(
        self,
        steps: int,
        tables: list[np.ndarray],
        reads: Sequence[tuple[int, int]],
        writes: Sequence[tuple[int, int]],
        batch: tuple[int, ...],
        masked: bool,
    ) -> list[np.ndarray]:
        """Run the loop, and return what the tables hold afterwards.

        A table has time first and the batch last; one of length one is the same at every step.
        Each input is read from, and each result written to, a (table, offset in time).
        """
        from pymc_laplace.backend.interpreter import run  # Numba is slow to import

        shapes = [table.shape[: -len(batch)] for table in tables]
        edges = np.cumsum([0, *map(math.prod, shapes)]).tolist()
        memory = np.empty((edges[-1], math.prod(batch)))
        views = [
            memory[a:b].reshape(s + batch)
            for a, b, s in zip(edges, edges[1:], shapes, strict=False)
        ]
        for view, table in zip(views, tables, strict=True):
            view[...] = table

        def addresses(registers: list[np.ndarray], places: Sequence[tuple[int, int]]) -> np.ndarray:
            rows = [
                (register, edges[table] + offset * len(own) + i, len(own) * (shapes[table][0] > 1))
                for own, (table, offset) in zip(registers, places, strict=True)
                for i, register in enumerate(own.tolist())
            ]
            return np.array(rows, int).reshape(-1, 3)

        registers = np.empty((self._count, memory.shape[1]))
        registers[list(self._constants.values())] = np.array(list(self._constants))[:, None]
        loads, stores = addresses(self._inputs, reads), addresses(self._results, writes)
        run(steps, loads, self._instructions, stores, registers, memory, masked)
        return views
