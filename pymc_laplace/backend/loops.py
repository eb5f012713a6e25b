"""Run a `Scan` once for the whole batch.

The step is traced with time as one more batch axis. Only the calls that both depend on the state
and feed it run step by step. The rest run before or after the loop, on all steps at once.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat
from typing import Any

import numpy as np

from pymc_laplace.backend.schedule import Schedule, needed_calls
from pymc_laplace.backend.slots import (
    CALL_COST,
    Kernel,
    Slot,
    batched,
    constant,
    expanded,
    working_dtype,
)
from pymc_laplace.backend.tape import Tape
from pymc_laplace.backend.unrolling import Unrolled, UnsupportedError

# The fixed cost of a loop from which it repays loading the interpreter, over a whole fit.
_WORTH_UNROLLING = 300 * CALL_COST


@dataclass
class _State:
    """A recurrent output. Step t reads its buffer at t + each of `reads`, and then writes it."""

    reads: list[int]
    writes: list[int]
    inputs: list[Slot]
    outputs: list[Slot]
    dtype: str
    #: It is a running sum of this, which nothing in the step reads.
    increment: Slot | None = None


def lower_scan(tracer: Any, node: Any, arguments: list[Slot]) -> list[Slot] | None:
    """Record a Scan of fixed length; return None for any other."""
    op, info, rest = node.op, node.op.info, iter(arguments)
    counts = 1, info.n_seqs, len(info.tap_array), info.n_untraced_sit_sot, info.n_nit_sot
    (length,), sequences, buffers, carried, lengths = (list(islice(rest, n)) for n in counts)
    fixed = list(rest)
    if info.as_while or any(slot.varies for slot in [length, *lengths]):
        return None
    steps = int(length.value)
    taps = list(zip(buffers, info.tap_array, strict=True))
    plain = (
        all(isinstance(slot.value, np.random.Generator) for slot in carried)
        and all(slot.shape[0] >= steps for slot in sequences)
        and all(slot.value == steps for slot in lengths)
        and all(slot.shape[0] == steps - min(lags) for slot, lags in taps[info.n_mit_mot :])
        and all(s.shape[0] >= steps + max(t) - min(0, *t) for s, t in taps[: info.n_mit_mot])
    )
    if steps < 1 or not plain:
        return None

    tracer.fill_in(arguments)
    varying = [slot for slot in [*sequences, *buffers, *fixed] if slot.varies]
    members = tracer.members if carried else _members(tracer, varying)
    operands = [members, *sequences, *buffers, *(slot for slot in fixed if slot.varies)]
    step = type(tracer)({}, {}, tracer.batch_ndim + 1)
    batch = members.value.shape if members.varies else (1,) * tracer.batch_ndim

    def example(slot: Slot, times: slice | None, batch: tuple[int, ...] | None = None) -> Slot:
        """Make an input of the step from some of a slot's steps, or from all of a fixed one."""
        values = batched(slot, tracer.batch_ndim)[times]
        values = np.moveaxis(values.astype(working_dtype(values.dtype.name)), 0, -step.batch_ndim)
        shape = values.shape[: -step.batch_ndim]
        full = values if batch is None else np.broadcast_to(values, shape + batch)
        return Slot(full, shape, True)

    batch = (min(2, steps), *batch)
    step.members = Slot(np.zeros(batch, bool), (), True)
    timed = [example(slot, slice(batch[0])) for slot in sequences]
    shared = [example(slot, None) if slot.varies else slot for slot in fixed]
    states = []
    for i, (slot, lags) in enumerate(taps):
        first, dtype = min(0, *lags), working_dtype(slot.value.dtype.name)
        writes = info.mit_mot_out_slices[i] if i < info.n_mit_mot else [0]
        inputs = [example(slot, slice(t - first, t - first + 1), batch) for t in lags]
        states.append(
            _State([t - first for t in lags], [t - first for t in writes], inputs, [], dtype)
        )
    inputs = [*timed, *(slot for state in states for slot in state.inputs), *carried, *shared]
    results = iter(step.trace(op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True))))
    for state in states:
        state.outputs = [_filled(step, slot, state) for slot in islice(results, len(state.writes))]
    mapped = list(islice(results, info.n_nit_sot))

    given = [step.members, *timed, *(slot for slot in shared if slot.varies)]
    loop = _Loop(step, given, len(timed), states, mapped, steps)
    kernel = Kernel(
        loop,
        cost=loop.cost,
        calls=loop.overhead / CALL_COST,
        width=steps * max(s.width for s in loop.schedules) + max([0, *(s.size for s in buffers)]),
        masked=partial(loop, masked=True) if any(s.can_mask for s in loop.schedules) else None,
    )
    return tracer.parts(tracer.call(kernel, operands, op, exact=True)) + [
        constant(s.value) for s in carried
    ]


def _members(tracer: Any, varying: Sequence[Slot]) -> Slot:
    """Return a scalar with the batch axes that the slots have between them."""
    scope = type(tracer)({}, {}, tracer.batch_ndim)
    scope.inputs, scope.calls = list(varying), tracer.calls
    return scope.members


def _filled(step: Any, slot: Slot, state: _State) -> Slot:
    """Give a new state the type, shape and batch of the old one."""
    slot, old = step.cast(slot, state.dtype), state.inputs[0]
    if slot.varies and slot.value.shape == old.value.shape:
        return slot
    shape = old.shape
    fill = Kernel(
        lambda x, like: np.broadcast_to(x, shape + like.shape), moves=True, cost=0, calls=3
    )
    return step.call(fill, [slot, step.members])


class _Loop:
    """The kernel of a Scan: a function of its sequences, buffers and other varying inputs."""

    def __init__(
        self,
        step: Tape,
        given: list[Slot],
        sequences: int,
        states: list[_State],
        mapped: list[Slot],
        steps: int,
    ) -> None:
        self._steps, self._sequences, self._ndim = steps, sequences, step.batch_ndim
        calls = needed_calls(step.calls, mapped + [s for state in states for s in state.outputs])
        _find_running_sums(states, calls, mapped)
        looped = [state for state in states if state.increment is None]
        reads = [slot for state in looped for slot in state.inputs]
        writes = [slot for state in looped for slot in state.outputs]
        stateful = set(reads)
        for call in calls:
            if not stateful.isdisjoint(call.arguments):
                stateful.add(call)
        body = [call for call in needed_calls(calls, writes) if call in stateful]
        inside = {*reads, *body}
        # A list of arrays cannot be cut into steps, so the call that makes one runs with its users.
        late = mapped + [state.increment for state in states if state.increment]
        after = [call for call in needed_calls(calls, late, inside) if call in stateful]

        def used(users: list[Slot], results: list[Slot]) -> list[Slot]:
            slots = [*(slot for call in users for slot in call.arguments), *results]
            return [slot for slot in dict.fromkeys(slots) if slot.varies]

        fed = [slot for slot in used(body, writes) if slot not in inside]
        kept = [slot for slot in used(after, late) if slot not in stateful]
        recorded = [slot for slot in used(after, late) if slot in inside]
        self._fed = len(fed)
        self._before = Schedule(given, fed + kept, calls, self._ndim)
        self._body = Schedule(fed + reads, writes + recorded, calls, self._ndim)
        self._after = Schedule(kept + recorded, late, calls, self._ndim)
        self.schedules = [self._before, self._body, self._after]
        self._states = [(s.reads, s.writes, s.dtype, s.increment is None) for s in states]
        self._mapped = len(mapped)
        self._records = [(slot.shape, getattr(slot.value, "dtype", None)) for slot in recorded]

        copies = sum(slot.size for slot in writes + recorded)
        calls_of_step = self._body.overhead + CALL_COST * (3 + len(writes + recorded))
        self._numpy_step = step_cost = (self._body.cost + 3 * copies, calls_of_step)
        self._unrolled = None
        if looped and steps * calls_of_step > _WORTH_UNROLLING:
            with suppress(UnsupportedError):
                self._unrolled = Unrolled(fed + reads, writes + recorded, body, self._ndim)
                step_cost = self._unrolled.cost, self._unrolled.overhead
        self.cost = steps * (self._before.cost + step_cost[0] + self._after.cost)
        self.overhead = self._before.overhead + self._after.overhead + 100 * CALL_COST
        self.overhead += steps * step_cost[1] * bool(looped)

    def _time_first(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(expanded(array, self._all_steps(array)), -self._ndim, 0)

    def _all_steps(self, array: np.ndarray) -> tuple[int, ...]:
        at = array.ndim - self._ndim
        return (*array.shape[:at], self._steps, *array.shape[at + 1 :])

    def _by_step(self, array: np.ndarray) -> Any:
        if array.shape[-self._ndim] == 1:
            return repeat(array)
        return np.expand_dims(np.ascontiguousarray(self._time_first(array)), -self._ndim)

    def __call__(self, members: np.ndarray, *arrays: np.ndarray, masked: bool = False) -> list:
        time, steps, rest = -self._ndim, self._steps, iter(arrays)
        timed = [
            np.moveaxis(a[:steps], 0, time).astype(working_dtype(a.dtype.name), copy=False)
            for a in islice(rest, self._sequences)
        ]
        buffers = [
            expanded(a, a.shape[: time + 1] + members.shape).astype(state[2], copy=False)
            for state, a in zip(self._states, rest, strict=False)
        ]
        clock = np.broadcast_to(members, (steps, *members.shape))
        early = self._before([clock, *timed, *(np.expand_dims(a, time) for a in rest)], masked)

        looped = [i for i, state in enumerate(self._states) if state[3]]
        reads = [(n, lag) for n, i in enumerate(looped) for lag in self._states[i][0]]
        writes = [(n, lead) for n, i in enumerate(looped) for lead in self._states[i][1]]
        writes += [(len(looped) + n, 0) for n in range(len(self._records))]
        histories, feeds, tables = [buffers[i] for i in looped], early[: self._fed], []
        if self._unrolled and self._interprets(members.size):
            tables = self._interpret(histories, feeds, reads, writes, members.shape, masked)
        elif looped:
            tables = self._step_by_step(histories, feeds, reads, writes, masked)

        late = self._after(early[self._fed :] + tables[len(looped) :], masked)
        increments = map(self._time_first, late[self._mapped :])
        for i, buffer in enumerate(buffers):
            if i in looped:
                buffers[i] = tables[looped.index(i)]
            else:
                buffers[i] = total = buffer.copy()
                total[1:] = next(increments)
                np.cumsum(total, axis=0, out=total)
        return buffers + [self._time_first(array) for array in late[: self._mapped]]

    def _interprets(self, members: int) -> bool:
        assert self._unrolled is not None
        cost, overhead = self._numpy_step
        return self._unrolled.cost * members + self._unrolled.overhead < cost * members + overhead

    def _step_by_step(
        self, buffers: list, feeds: list, reads: list, writes: list, masked: bool
    ) -> list:
        """Return the buffers after the last step, and then what was recorded at every step."""
        time, body = -self._ndim, self._body
        tables = [list(np.expand_dims(buffer, time)) for buffer in buffers]
        tables += [[None] * self._steps for _ in self._records]
        for t, *inputs in zip(range(self._steps), *map(self._by_step, feeds), strict=False):
            for table, lag in reads:
                inputs.append(tables[table][t + lag])
            for (table, lead), value in zip(writes, body(inputs, masked), strict=True):
                tables[table][t + lead] = value
        finished = [np.array(table).squeeze(time) for table in tables[: len(buffers)]]
        return finished + [_joined(record, time) for record in tables[len(buffers) :]]

    def _interpret(
        self, buffers: list, feeds: list, reads: list, writes: list, batch: tuple, masked: bool
    ) -> list:
        """Do the same with scalar instructions."""
        assert self._unrolled is not None
        time, ones = -self._ndim, (1,) * len(batch)
        tables = buffers + [np.empty((self._steps, *shape, *ones)) for shape, _ in self._records]
        fed = [(len(tables) + n, 0) for n in range(len(feeds))]
        tables += [np.moveaxis(feed, time, 0) for feed in feeds]
        tables = self._unrolled(self._steps, tables, fed + reads, writes, batch, masked)
        records = zip(tables[len(buffers) :], self._records, strict=False)
        return [a.astype(b.dtype, copy=False) for a, b in zip(tables, buffers, strict=False)] + [
            np.moveaxis(table, 0, time).astype(dtype, copy=False) for table, (_, dtype) in records
        ]


def _joined(record: list, time: int) -> Any:
    """Join the values of every step along the time axis."""
    if isinstance(record[0], list):  # of a call with several outputs
        return [_joined(list(column), time) for column in zip(*record, strict=True)]
    return np.moveaxis(np.array(record).squeeze(time), 0, time)


def _find_running_sums(states: list[_State], calls: list[Slot], mapped: list[Slot]) -> None:
    """Mark the states that only add up terms, as the gradient of a parameter does."""
    results = mapped + [slot for state in states for slot in state.outputs]
    uses = Counter([*(slot for call in calls for slot in call.arguments), *results])
    for state in states:
        if (state.reads, state.writes) != ([0], [1]):
            continue
        (old,), (new,) = state.inputs, state.outputs
        adds = new.kernel is not None and new.kernel.function is np.add
        if adds and old in new.arguments and uses[old] == uses[new] == 1:
            (term,) = (slot for slot in new.arguments if slot is not old)
            state.increment = term if len(term.shape) == len(old.shape) else None
