"""A traced graph as a function of batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pymc_laplace.backend.schedule import Schedule, needed_calls
from pymc_laplace.backend.tracing import Tracer

__all__ = ["Program", "full_batch", "needed_calls"]

# Elements in the largest intermediate array of one chunk: to stay in cache, and to stay in memory.
_CACHED_ELEMENTS = 100_000
_MAX_ELEMENTS = 4_000_000
# Shorter batches make short inner loops, which are slower than going one point at a time.
_SHORTEST_CHUNK = 32


def full_batch(array: np.ndarray, batch: int) -> np.ndarray:
    """Repeat an output that does not vary along the batch."""
    return array if array.shape[-1] == batch else np.repeat(array, batch, axis=-1)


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

    Attributes
    ----------
    cost, overhead
        Estimates, in about nanoseconds of one core, of the work for each batch member and of the
        work for each call whatever the batch. They depend on the graph alone.
    width
        Elements per batch member of the largest intermediate array.
    shapes
        The shapes of the outputs, without batch axes.
    """

    def __init__(
        self,
        examples: Mapping[Any, np.ndarray],
        data: Mapping[Any, Any],
        outputs: Sequence[Any],
        derivative_of: Sequence[Any] = (),
        batch_ndim: int = 1,
    ) -> None:
        tracer = Tracer(examples, data, batch_ndim, sketching=True)
        tracer.trace(derivative_of)
        primal = set(tracer.calls)
        results = tracer.trace(outputs)
        self._run = Schedule(tracer.inputs, results, tracer.calls, batch_ndim, exact=primal)
        self.width, self.cost, self.overhead = self._run.width, self._run.cost, self._run.overhead
        self.shapes = [slot.shape for slot in results]
        self._can_mask = bool(derivative_of) and self._run.can_mask
        self._masked_calls = self._needed = 0

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Return the outputs. Batch axes that an output does not vary along have length one."""
        with np.errstate(all="ignore"):
            if self._masked_calls > 0:
                self._masked_calls -= 1
                return self._run(inputs, masked=True)
            outputs = self._run(inputs)
            # The branch that a switch did not take gets a zero cotangent, which must stay zero
            # even when the branch is infinite or undefined. That product is slower, so it is
            # tried first only for as long as it keeps being needed.
            if self._can_mask and any(np.isnan(a).any() for a in outputs):
                self._masked_calls, self._needed = self._needed, min(2 * self._needed + 1, 64)
                return self._run(inputs, masked=True)
        self._needed = 0
        return outputs

    def in_chunks(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Call the program on as much of its one batch axis at a time as fits in cache."""
        batch = max(array.shape[-1] for array in inputs)
        # A loop's many calls need a long batch to share them, cache or no cache.
        step = max(_CACHED_ELEMENTS // self.width, int(8 * self.overhead / (self.cost + 1)))
        if step < _SHORTEST_CHUNK:
            step = _SHORTEST_CHUNK if self.width * 10 < _CACHED_ELEMENTS else 1
        step = max(1, min(step, _MAX_ELEMENTS // self.width))
        if batch <= step:
            return self(*inputs)
        step = -(-batch // -(-batch // step))  # chunks of equal length
        outputs: list[np.ndarray] = []
        for start in range(0, batch, step):
            at = (..., slice(start, start + step))
            parts = self(*(a if a.shape[-1] == 1 else np.ascontiguousarray(a[at]) for a in inputs))
            outputs = outputs or [np.empty((*a.shape[:-1], batch), a.dtype) for a in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[at] = part
        return outputs
