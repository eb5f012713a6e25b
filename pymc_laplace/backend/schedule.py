"""Run recorded calls in order, freeing and reusing memory along the way."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from pymc_laplace.backend.slots import CALL_COST, Slot, batched


class _Step(NamedTuple):
    function: Callable
    arguments: tuple[int, ...]
    result: int
    dead: tuple[int, ...]


def needed_calls(calls: list[Slot], outputs: Sequence[Slot], given: Collection = ()) -> list[Slot]:
    """Keep the calls that the outputs depend on, in order, short of those that are given."""
    live = set(outputs)
    for call in reversed(calls):
        if call in live and call not in given:
            live.update(call.arguments)
    return [call for call in calls if call in live and call not in given]


class Schedule:
    """A function from the values of some slots to the values of others.

    Parameters
    ----------
    inputs, results
        The slots that it takes and returns.
    calls
        The trace.
    batch_ndim
        How many batch axes the values have.
    exact
        The calls that are never masked.
    """

    def __init__(
        self,
        inputs: Sequence[Slot],
        results: Sequence[Slot],
        calls: list[Slot],
        batch_ndim: int,
        exact: Collection[Slot] = (),
    ) -> None:
        calls = needed_calls(calls, results, set(inputs))
        kernels = [call.kernel for call in calls if call.kernel]
        self.width = max([1, *(call.size for call in calls), *(k.width for k in kernels)])
        self.cost = sum(call.cost for call in calls)
        self.overhead = CALL_COST * sum(kernel.calls for kernel in kernels)

        position = {slot: i for i, slot in enumerate(inputs)}
        self._start: list[Any] = [None] * len(inputs)
        for slot in [*(a for call in calls for a in (*call.arguments, call)), *results]:
            if slot not in position:
                position[slot] = len(self._start)
                self._start.append(None if slot.varies else batched(slot, batch_ndim))
        self._results = [position[slot] for slot in results]
        self._steps: list[_Step] = []
        self._masked_steps: list[_Step] = []
        self._plan(calls, set(results), position, exact)
        self.can_mask = self._steps != self._masked_steps

    def _plan(self, calls: list[Slot], results: set, position: dict, exact: Collection) -> None:
        """Free each value after its last use, and let ufuncs write over dying ones."""
        last_use = {slot: call for call in calls for slot in call.arguments if slot not in results}
        ufuncs = {c for c in calls if c.kernel and isinstance(c.kernel.function, np.ufunc)}
        viewed = {slot for call in calls if call not in ufuncs for slot in call.arguments}
        reusable = ufuncs - viewed
        for call in calls:
            assert call.kernel is not None
            function = call.kernel.function
            dying = [slot for slot in call.arguments if slot.varies and last_use.get(slot) is call]
            arguments = [position[slot] for slot in call.arguments]
            step = _Step(
                function, tuple(arguments), position[call], tuple(map(position.__getitem__, dying))
            )
            masked = call.kernel.masked and step._replace(function=call.kernel.masked)
            if call in ufuncs:
                for i, slot in enumerate(call.arguments):
                    if not slot.varies and slot.size == 1:  # NumPy's quickest loop takes 0-d arrays
                        arguments[i] = len(self._start)
                        self._start.append(slot.value.reshape(()))
                form = call.value.shape, call.value.dtype
                buffers = [
                    s for s in dying if s in reusable and (s.value.shape, s.value.dtype) == form
                ]
                if function not in (np.maximum, np.minimum):  # these need `out=` by name
                    arguments += [position[slot] for slot in buffers[:1]]
                step = step._replace(arguments=tuple(arguments))
            self._steps.append(step)
            self._masked_steps.append(masked if masked and call not in exact else step)

    def __call__(self, inputs: Sequence[Any], masked: bool = False) -> list[Any]:
        """Return the results. With `masked`, products take 0 * inf as 0."""
        values = self._start.copy()
        values[: len(inputs)] = inputs
        for function, arguments, result, dead in self._masked_steps if masked else self._steps:
            match arguments:  # twice as quick as unpacking a list
                case (a, b):
                    values[result] = function(values[a], values[b])
                case (a,):
                    values[result] = function(values[a])
                case (a, b, c):
                    values[result] = function(values[a], values[b], values[c])
                case _:
                    values[result] = function(*[values[i] for i in arguments])
            for i in dead:
                values[i] = None
        return [values[i] for i in self._results]
