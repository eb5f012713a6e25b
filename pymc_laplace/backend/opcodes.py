"""The instructions of the loop interpreter, and NumPy's functions written in them."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np
from pytensor.scalar import math as scalar_math

from pymc_laplace.backend.elementwise import FUNCTIONS, where


class Opcode(IntEnum):
    """An operation on doubles. Truth is one, and falsehood zero."""

    # Numba's cache holds these numbers, and is renewed only when interpreter.py changes.
    MULTIPLY, ADD, SUBTRACT, DIVIDE, SQRT = range(5)
    WHERE, MAXIMUM, LESS, EQUAL, ABS = range(5, 10)
    EXP, LOG, LOG1P, EXPM1, TANH, SIN, COS, POWER = range(10, 18)


def passes(code: int) -> float:
    """Estimate an instruction's time for one batch member, in the units of `Kernel.cost`."""
    return 1 if code <= Opcode.SUBTRACT else 5 if code < Opcode.EXP else 20


def _is(code: Opcode) -> Callable:
    return lambda emit, *operands: emit(code, *operands)


def _negative(emit: Callable, a: Any) -> Any:
    return emit(Opcode.MULTIPLY, a, -1.0)


def _not(emit: Callable, a: Any) -> Any:
    return emit(Opcode.EQUAL, a, 0.0)


def _at_most(emit: Callable, a: Any, b: Any) -> Any:
    return emit(Opcode.ADD, emit(Opcode.LESS, a, b), emit(Opcode.EQUAL, a, b))


def _sigmoid(emit: Callable, a: Any) -> Any:
    return emit(Opcode.DIVIDE, 1.0, emit(Opcode.ADD, 1.0, emit(Opcode.EXP, _negative(emit, a))))


def _softplus(emit: Callable, a: Any) -> Any:
    tail = emit(Opcode.EXP, _negative(emit, emit(Opcode.ABS, a)))
    return emit(Opcode.ADD, emit(Opcode.MAXIMUM, a, 0.0), emit(Opcode.LOG1P, tail))


#: For a function of arrays, one that emits its instructions and returns the result's registers.
TRANSLATIONS: dict[Any, Any] = {
    where: _is(Opcode.WHERE),
    np.negative: _negative,
    np.square: lambda emit, a: emit(Opcode.MULTIPLY, a, a),
    np.reciprocal: lambda emit, a: emit(Opcode.DIVIDE, 1.0, a),
    np.minimum: lambda emit, *ab: _negative(
        emit, emit(Opcode.MAXIMUM, *(_negative(emit, x) for x in ab))
    ),
    np.greater: lambda emit, a, b: emit(Opcode.LESS, b, a),
    np.less_equal: _at_most,
    np.greater_equal: lambda emit, a, b: _at_most(emit, b, a),
    np.not_equal: lambda emit, a, b: _not(emit, emit(Opcode.EQUAL, a, b)),
    np.isnan: lambda emit, a: _not(emit, emit(Opcode.EQUAL, a, a)),
    np.isinf: lambda emit, a: emit(Opcode.EQUAL, emit(Opcode.ABS, a), np.inf),
    FUNCTIONS[scalar_math.Sigmoid]: _sigmoid,
    FUNCTIONS[scalar_math.Softplus]: _softplus,
}
TRANSLATIONS |= {getattr(np, c.name.lower()): _is(c) for c in Opcode if c != Opcode.WHERE}
#: The same, for functions that are translated only where the operands are true or false.
LOGICAL: dict[Any, Callable] = {
    np.bitwise_and: _is(Opcode.MULTIPLY),
    np.bitwise_or: _is(Opcode.MAXIMUM),
    np.invert: _not,
}
