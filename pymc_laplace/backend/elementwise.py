"""Vectorised NumPy versions of PyTensor's scalar ops."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply
from pytensor.scalar import math as scalar_math
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.utils import import_func_from_string
from scipy import special

from pymc_laplace.backend.slots import Kernel

# exp overflows from 709.8.
_EXP_LIMIT = 700.0
# Inside this range log(ndtr(x)) has nine digits or more, and takes half the time of log_ndtr.
_NDTR_RANGE = 5.0


def _softplus(x: np.ndarray) -> np.ndarray:
    result = np.asarray(np.exp(x))
    np.log1p(result, out=result)
    return result if x.max(initial=0) < _EXP_LIMIT else np.where(x < _EXP_LIMIT, result, x)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    # SciPy's expit has no SIMD loop and takes three times as long.
    result = np.asarray(np.negative(x))
    np.exp(result, out=result)
    result += 1
    return np.reciprocal(result, out=result)


def _log_ndtr(x: np.ndarray) -> np.ndarray:
    result = np.asarray(np.log(special.ndtr(x)))
    far = np.abs(x) > _NDTR_RANGE
    result[far] = special.log_ndtr(x[far])
    return result


def _log1mexp(x: np.ndarray) -> np.ndarray:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


class LogNdtr(ps.UnaryScalarOp):
    """The log of the standard normal CDF, with derivatives that stay finite in both tails."""

    nfunc_spec = ("scipy.special.log_ndtr", 1, 1)  # by which PyTensor's Numba backend finds it

    def impl(self, x: float) -> float:
        """Evaluate at one number."""
        return special.log_ndtr(x)

    def make_node(self, x: Any) -> Apply:
        """Give double precision whatever the input."""
        return Apply(self, [x], [ps.float64()])

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        """Multiply by the inverse Mills ratio, formed on the log scale."""
        (x,) = inputs
        return [cotangents[0] * ps.exp(-0.5 * x * x - 0.5 * np.log(2 * np.pi) - self(x))]


log_ndtr = Elemwise(LogNdtr())


def where(condition: np.ndarray, yes: np.ndarray, no: np.ndarray) -> np.ndarray:
    """Do as `np.where`, but skip the copy for a check that every element passes."""
    if yes.size > 500 and condition.all() and np.broadcast(condition, yes, no).shape == yes.shape:
        return yes
    return np.where(condition, yes, no)


def _clip(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    # Where the bounds cross, PyTensor tries the lower one first and NumPy the upper.
    return np.where(x < low, low, np.where(x > high, high, x))


def _trigamma(x: np.ndarray) -> np.ndarray:
    """Shift up by the recurrence and sum the series (Abramowitz and Stegun, 6.4.6 and 6.4.12)."""
    if not (x > 0).all():
        return special.zeta(2.0, x)  # ten times slower
    inverse = 1 / (x + 9)
    series = np.polyval([-691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6, 1], inverse**2)
    return sum((x + k) ** -2 for k in range(9)) + inverse * (series + inverse / 2)


def _tabulated(function: Callable, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compute function(a + b) once for each distinct value, as with counts plus a dispersion."""
    data, shift = (a, b) if a.shape[-1] == 1 else (b, a)
    if data.shape[-1] == 1 and shift.size == shift.shape[-1] > 3 and data.size > 30:
        distinct, which = np.unique(data, return_inverse=True)
        table = function(distinct[:, None] + shift.ravel())
        return table.take(which.reshape(data.shape[:-1]), axis=0).reshape(np.broadcast(a, b).shape)
    return function(a + b)


def _masked_multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    result = a * b
    return np.where((a == 0) | (b == 0), 0.0, result) if np.isnan(result.sum()) else result


def _masked_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    result = a / b
    return np.where(a == 0, 0.0, result) if np.isnan(result.sum()) else result


#: For a costly function f, the function f(a + b).
TABULATED: dict[Any, Callable] = {
    f: partial(_tabulated, f) for f in (special.gammaln, special.psi, _trigamma)
}
_MASKED: dict[Any, Callable] = {np.multiply: _masked_multiply, np.divide: _masked_divide}
# The time for one element, in units of an addition.
_PASSES: dict[Any, float] = {
    **dict.fromkeys([np.divide, np.reciprocal, np.sqrt, where], 1.5),
    **dict.fromkeys([np.exp, np.log, np.log1p, np.expm1, np.tanh, _clip, _sigmoid], 4),
    **dict.fromkeys([np.power, np.sin, np.cos, np.tan, np.arctan, _softplus], 10),
    **dict.fromkeys([_log_ndtr, _log1mexp, _trigamma, *TABULATED.values()], 20),
    **dict.fromkeys([special.gammaln, special.psi, special.erf, special.erfc, special.erfcx], 20),
}
_OTHER_SPECIAL_FUNCTION = 200

FUNCTIONS: dict[type, Callable] = {
    ps.Clip: _clip,
    scalar_math.Softplus: _softplus,
    scalar_math.Sigmoid: _sigmoid,
    scalar_math.Log1mexp: _log1mexp,
    scalar_math.TriGamma: _trigamma,
    scalar_math.PolyGamma: lambda n, x: special.polygamma(n.astype(int), x),
    LogNdtr: _log_ndtr,
}


@lru_cache(256)
def array_function(scalar_op: Any) -> Callable | None:
    """Return a function that applies the op to whole arrays, if there is one."""
    if type(scalar_op) in FUNCTIONS:
        return FUNCTIONS[type(scalar_op)]
    spec = getattr(scalar_op, "nfunc_spec", None)
    return import_func_from_string(spec[0]) if spec and spec[2] == 1 else None


@lru_cache(256)
def kernel(function: Callable) -> Kernel:
    """Return the kernel of an elementwise function."""
    name = getattr(function, "__name__", "")
    simple = not name or getattr(np, name, None) is function
    passes = _PASSES.get(function, 1 if simple else _OTHER_SPECIAL_FUNCTION)
    calls = 1 if isinstance(function, np.ufunc) else 1 + min(passes, 20)
    return Kernel(function, passes=passes, calls=calls, masked=_MASKED.get(function))
