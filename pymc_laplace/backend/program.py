"""A traced graph as a function of batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pymc_laplace.backend.tracing import Slot, Tracer, batched

# Elements in the largest intermediate array of one chunk.
_CHUNK_ELEMENTS = 320_000


class _Step(NamedTuple):
    function: Callable
    arguments: tuple[int, ...]
    result: int
    dead: tuple[int, ...]


def _masked_multiply(a: np.ndarray, b: np.ndarray, out: Any = None) -> np.ndarray:
    result = a * b
    return np.where((a == 0) | (b == 0), 0.0, result) if np.isnan(result.sum()) else result


def _masked_divide(a: np.ndarray, b: np.ndarray, out: Any = None) -> np.ndarray:
    result = a / b
    return np.where(a == 0, 0.0, result) if np.isnan(result.sum()) else result


# The branch that a switch did not take gets a zero cotangent, which must stay zero even when the
# branch itself is infinite or undefined.
_MASKED: dict[Any, Callable] = {np.multiply: _masked_multiply, np.divide: _masked_divide}


def full_batch(array: np.ndarray, batch: int) -> np.ndarray:
    """Repeat an output that does not vary along the batch."""
    return array if array.shape[-1] == batch else np.repeat(array, batch, axis=-1)


def needed_calls(calls: list[Slot], outputs: list[Slot]) -> list[Slot]:
    """Keep the calls that the outputs depend on, in order."""
    live = set(outputs)
    for call in reversed(calls):
        if call in live:
            live.update(call.arguments)
    return [call for call in calls if call in live]


class Program:
    """Computes `outputs` from arrays with trailing batch axes.

    Parameters
    ----------
    examples
        A value for each input. A batch axis has length one only if it always will.
    data
        Values of the variables that do not change.
    outputs
        The variables to compute.
    derivative_of
        The variables that the outputs are derivatives of, if they are.
    batch_ndim
        How many batch axes the inputs have.
    """

    def __init__(
        self,
        examples: Mapping[Any, np.ndarray],
        data: Mapping[Any, Any],
        outputs: Sequence[Any],
        derivative_of: Sequence[Any] = (),
        batch_ndim: int = 1,
    ) -> None:
        tracer = Tracer(examples, data, batch_ndim)
        tracer.trace(derivative_of or outputs)
        primal = set(tracer.calls)
        results = tracer.trace(outputs)
        calls = needed_calls(tracer.calls, results)
        sizes = [int(np.prod(call.shape)) for call in calls]
        #: Elements per batch member: of the largest intermediate, and of all of them.
        self.width, self.cost = max([1, *sizes]), sum(sizes)
        self.shapes = [slot.shape for slot in results]

        position = {tracer.slots[variable]: i for i, variable in enumerate(examples)}
        self._start: list[Any] = [None] * len(position)
        for slot in [*(a for call in calls for a in (*call.arguments, call)), *results]:
            if slot not in position:
                position[slot] = len(self._start)
                self._start.append(None if slot.varies else batched(slot, batch_ndim))
        self._results = [position[slot] for slot in results]
        self._steps = _schedule(calls, results, position)
        self._masked_steps = [
            step if call in primal else step._replace(function=_MASKED.get(step[0], step[0]))
            for call, step in zip(calls, self._steps, strict=True)
        ]
        self._may_need_masks = bool(derivative_of) and any(s[0] is np.where for s in self._steps)

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Return the outputs. Batch axes that an output does not vary along have length one."""
        with np.errstate(all="ignore"):
            outputs = self._run(self._steps, inputs)
            if self._may_need_masks and _any_nan(outputs):
                outputs = self._run(self._masked_steps, inputs)
                if not _any_nan(outputs):
                    self._steps, self._may_need_masks = self._masked_steps, False
        return outputs

    def in_chunks(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Call the program on as much of its one batch axis at a time as fits in cache."""
        batch = max(array.shape[-1] for array in inputs)
        # Short batches make short inner loops, so wide graphs go one point at a time.
        step = _CHUNK_ELEMENTS // self.width if self.width < _CHUNK_ELEMENTS // 32 else 1
        if batch <= step:
            return self(*inputs)
        outputs: list[np.ndarray] = []
        for start in range(0, batch, step):
            at = (..., slice(start, start + step))
            parts = self(*(a if a.shape[-1] == 1 else np.ascontiguousarray(a[at]) for a in inputs))
            outputs = outputs or [np.empty((*a.shape[:-1], batch), a.dtype) for a in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[at] = part
        return outputs

    def _run(self, steps: list[_Step], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = self._start.copy()
        values[: len(inputs)] = inputs
        for function, arguments, result, dead in steps:
            values[result] = function(*[values[i] for i in arguments])
            for i in dead:
                values[i] = None
        return [values[i] for i in self._results]


def _any_nan(arrays: list[np.ndarray]) -> bool:
    return any(np.isnan(array).any() for array in arrays)


def _schedule(calls: list[Slot], results: list[Slot], position: dict[Slot, int]) -> list[_Step]:
    """Free each value after its last use, and let ufuncs write over dying ones to stay in cache."""
    last_use = {slot: call for call in calls for slot in call.arguments if slot not in results}
    is_ufunc = {call: call.kernel and isinstance(call.kernel.function, np.ufunc) for call in calls}
    viewed = {slot for call in calls if not is_ufunc[call] for slot in call.arguments}
    steps = []
    for call in calls:
        assert call.kernel is not None
        dying = [slot for slot in call.arguments if slot.varies and last_use.get(slot) is call]
        buffers = [
            slot
            for slot in dying
            if is_ufunc[call]
            and is_ufunc.get(slot)
            and slot not in viewed
            and call.kernel.function not in (np.maximum, np.minimum)  # these need `out=` by name
            and (slot.value.shape, slot.value.dtype) == (call.value.shape, call.value.dtype)
        ]
        arguments = tuple(position[slot] for slot in [*call.arguments, *buffers[:1]])
        dead = tuple(position[slot] for slot in dying)
        steps.append(_Step(call.kernel.function, arguments, position[call], dead))
    return steps
