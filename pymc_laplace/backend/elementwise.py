"""Vectorised NumPy versions of PyTensor's scalar ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply
from pytensor.scalar import math as scalar_math
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.utils import import_func_from_string
from scipy import special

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

_FUNCTIONS: dict[type, Callable] = {
    ps.Clip: np.clip,
    scalar_math.Softplus: _softplus,
    scalar_math.Sigmoid: _sigmoid,
    scalar_math.Log1mexp: _log1mexp,
    scalar_math.TriGamma: partial(special.zeta, 2.0),
    LogNdtr: _log_ndtr,
}


def array_function(scalar_op: Any) -> Callable | None:
    """Return a function that applies the op to whole arrays, if there is one."""
    if type(scalar_op) in _FUNCTIONS:
        return _FUNCTIONS[type(scalar_op)]
    spec = getattr(scalar_op, "nfunc_spec", None)
    return import_func_from_string(spec[0]) if spec else None
