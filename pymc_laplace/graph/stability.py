"""Rewrites that keep precision in the tails, by never forming a probability only to take its log.

Each function returns an equal expression, up to broadcasting, or None if it has none to offer.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.tensor import special
from pytensor.tensor.basic import Join

from pymc_laplace.backend.elementwise import log_ndtr
from pymc_laplace.backend.special import LogNormalCdf
from pymc_laplace.graph.patterns import MOVES, affine, number, op_of


def as_cdf(variable: Any) -> tuple[float, float, Any, Callable] | None:
    """Write a variable as shift + factor * F(x) for the logistic or normal CDF F.

    Returns shift, factor, x and log F.
    """
    shift, factor, base = affine(variable)
    op = op_of(base)
    if isinstance(op, ps.Sigmoid):
        return shift, factor, base.owner.inputs[0], lambda x: -pt.softplus(-x)
    if isinstance(op, ps.Erf):
        return shift - factor, 2 * factor, np.sqrt(2) * base.owner.inputs[0], log_ndtr
    if isinstance(op, ps.Erfc):
        return shift, 2 * factor, -np.sqrt(2) * base.owner.inputs[0], log_ndtr
    return None


def _plus_log(result: Any, factor: float) -> Any:
    return result if factor == 1 else result + np.log(factor)


def _log(variable: Any, offset: float = 0.0) -> Any:
    """Return log(offset + variable)."""
    if cdf := as_cdf(variable):
        shift, factor, x, log_cdf = cdf
        if factor and shift + offset == max(0, -factor):
            return _plus_log(log_cdf(x if factor > 0 else -x), abs(factor))
        return None
    shift, factor, base = affine(variable)
    op, shift = op_of(base), shift + offset
    if isinstance(op, ps.Exp):
        (x,) = base.owner.inputs
        if shift == 0 and factor > 0:
            return _plus_log(x, factor)
        if shift == abs(factor) > 0:
            return _plus_log(pt.softplus(x) if factor > 0 else pt.log1mexp(x), shift)
    elif isinstance(op, special.Softmax) and shift == 0 and factor > 0:
        return _plus_log(special.log_softmax(base.owner.inputs[0], axis=op.axis), factor)
    elif isinstance(op, (*MOVES, Join)):
        count = len(base.owner.inputs) if isinstance(op, Join) else 1
        parts = base.owner.inputs[:count]
        parts = [part if factor == 1 else np.float64(factor) * part for part in parts]
        logs = [_log(part, shift) for part in parts]
        pairs = list(zip(logs, parts, strict=True))
        if any(log is not None and log.type.shape == part.type.shape for log, part in pairs):
            logs = [
                log if log is not None and log.type.shape == p.type.shape else _plain_log(p, shift)
                for log, p in pairs
            ]
            return op(*logs, *base.owner.inputs[count:])
    return None


def _plain_log(variable: Any, offset: float) -> Any:
    if offset == 1:
        return pt.log1p(variable)
    return pt.log(variable + np.float64(offset) if offset else variable)


def _logistic(numerator: Any, denominator: Any) -> Any:
    """Write a / (1 + exp(x)) with a sigmoid."""
    shift, factor, base = affine(denominator)
    if not (isinstance(op_of(base), ps.Exp) and shift == factor == 1):
        return None
    (x,) = base.owner.inputs
    if numerator is None or number(numerator) == 1:
        return pt.sigmoid(-x)
    if isinstance(op_of(numerator), ps.Exp) and numerator.owner.inputs[0] is x:
        return pt.sigmoid(x)
    return numerator * pt.sigmoid(-x)


def _power(base: Any, exponent: float | None) -> Any:
    if exponent == 2 and isinstance(op_of(base), ps.Abs):
        # As in a norm. The kink would make the curvature zero at zero.
        (x,) = base.owner.inputs
        return pt.sqr(x) if x.type.dtype.startswith("float") else None
    return _logistic(None, base) if exponent == -1 else None


def stable_form(variable: Any) -> Any:
    """Rewrite the op that makes a variable."""
    op, inputs = op_of(variable), variable.owner.inputs
    if isinstance(op, ps.Log | ps.Log1p):
        log, (shift, factor, base) = (
            _log(inputs[0], float(isinstance(op, ps.Log1p))),
            affine(inputs[0]),
        )
        if log is None and isinstance(op, ps.Log) and shift == 1:
            return pt.log1p(base if factor == 1 else np.float64(factor) * base)
        return log
    if isinstance(op, special.XLogY | special.XLog1PY):
        weight, log = inputs[0], _log(inputs[1], float(isinstance(op, special.XLog1PY)))
        if log is None or number(weight) not in (None, 0):
            return None if log is None else weight * log
        # Only 0 * -inf is set aside, so that the slope in the weight is right at zero.
        return weight * pt.switch(pt.eq(weight, 0) & pt.isinf(log), 0.0, log)
    if isinstance(op, ps.TrueDiv):
        return _logistic(*inputs)
    if isinstance(op, ps.Reciprocal | ps.Sqr):
        return _power(inputs[0], 2 if isinstance(op, ps.Sqr) else -1)
    if isinstance(op, ps.Pow):
        return _power(inputs[0], number(inputs[1]))
    if isinstance(op, LogNormalCdf):
        return log_ndtr(*inputs)
    # The chance of a count of zero, which every hurdle and zero-truncated likelihood needs.
    if isinstance(op, ps.BetaInc) and number(inputs[1]) == 1:
        a, _, x = inputs
        return pt.exp(pt.switch((a > 0) & (x <= 1), a * pt.log(x), np.nan))
    if isinstance(op, ps.GammaIncC) and number(inputs[0]) == 1:
        return pt.exp(pt.switch(inputs[1] >= 0, -inputs[1], np.nan))
    return None
