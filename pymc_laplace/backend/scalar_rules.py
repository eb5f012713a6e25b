"""Derivatives of elementwise ops, built without PyTensor's slow type inference."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply, Constant
from pytensor.scalar import math as scalar_math

from pymc_laplace.backend.elementwise import LogNdtr

# The step, relative to a shape parameter's scale, that leaves nine digits of a central difference.
_STEP = 3e-5

_tensor_type = cache(pt.TensorType)


@cache
def _constant(value: float, ndim: int) -> Any:
    return pt.constant(np.full((1,) * ndim, value, "float64"))


def build(op: Any, *inputs: Any, dtype: str = "float64") -> Any:
    """Apply an elementwise op to numbers and to tensors that have equally many axes."""
    shapes = [v.type.shape for v in inputs if not isinstance(v, int | float)]
    shape = shapes[0]
    if shapes.count(shape) < len(shapes):
        shape = tuple(
            next((n for n in sizes if n not in (1, None)), None if None in sizes else 1)
            for sizes in zip(*shapes, strict=True)
        )
    tensors = [_constant(v, len(shape)) if isinstance(v, int | float) else v for v in inputs]
    return Apply(op, tensors, [pt.TensorVariable(_tensor_type(dtype, shape), None)]).outputs[0]


add, sub, mul, div = (partial(build, op) for op in (pt.add, pt.sub, pt.mul, pt.true_div))
neg, exp, log, sqr = (partial(build, op) for op in (pt.neg, pt.exp, pt.log, pt.sqr))
switch, sigmoid = partial(build, pt.switch), partial(build, pt.sigmoid)
equal = partial(build, pt.eq, dtype="bool")


def _product(i: int, g: Any, z: Any, *factors: Any) -> Any:
    return mul(g, *factors[:i], *factors[i + 1 :])


def _power(i: int, g: Any, z: Any, x: Any, y: Any) -> Any:
    # A root's infinite slope at zero counts as zero: an exact zero comes from the data, as with no
    # spend in a period, and does not move with the parameters.
    if i == 0 and isinstance(y, Constant) and (y.data >= 1).all():
        return mul(g, y, build(pt.pow, x, sub(y, 1)))
    at_zero = equal(x, 0)
    safe = add(x, at_zero)
    if i == 1:
        return mul(g, z, log(safe))
    if isinstance(y, Constant):
        return mul(g, y, build(pt.pow, safe, sub(y, 1)), switch(at_zero, equal(y, 1), 1))
    return mul(g, add(mul(y, div(z, safe)), mul(at_zero, equal(y, 1))))


def _clip(i: int, g: Any, z: Any, x: Any, low: Any, high: Any) -> Any:
    below, above = x < low, (x >= low) & (x > high)
    return switch((~(below | above), below, above)[i], g, 0)


def _difference(function: Callable, x: Any) -> Any:
    step = disconnected_grad(_STEP * x / pt.sqrt(1 + x))
    return (function(x + step) - function(x - step)) / (2 * step)


def _incomplete_gamma(i: int, g: Any, z: Any, k: Any, x: Any, sign: int = 1) -> Any:
    """Differentiate the regularised lower function, or with a negative sign the upper one."""
    k, x = k.astype("float64"), x.astype("float64")
    if i == 1:
        return sign * g * pt.exp(pt.special.xlogy(k - 1, x) - x - pt.gammaln(k))
    # Only the smaller tail has the precision to be differenced. The other gets a trivial argument.
    lower = x < k
    below, above = pt.switch(lower, x, 0.0), pt.switch(lower, np.inf, x)
    return sign * g * _difference(lambda s: pt.gammainc(s, below) - pt.gammaincc(s, above), k)


def _incomplete_beta(i: int, g: Any, z: Any, *inputs: Any) -> Any:
    a, b, x = (v.astype("float64") for v in inputs)
    if i == 2:
        density = pt.special.xlogy(a - 1, x) + pt.special.xlog1py(b - 1, -x)
        return g * pt.exp(density - pt.gammaln(a) - pt.gammaln(b) + pt.gammaln(a + b))
    lower = x * (a + b) < a

    def smaller_tail(shape: Any) -> Any:
        p, q = (a, shape) if i else (shape, b)
        return pt.betainc(
            pt.switch(lower, p, q), pt.switch(lower, q, p), pt.switch(lower, x, 1 - x)
        )

    return g * pt.switch(lower, 1.0, -1.0) * _difference(smaller_tail, b if i else a)


def _log_ndtr(i: int, g: Any, z: Any, x: Any) -> Any:
    return mul(g, exp(sub(mul(-0.5, add(sqr(x), float(np.log(2 * np.pi)))), z)))


#: For each op, the cotangent of input i given the output's cotangent g and value z, or None.
RULES: dict[type, Callable] = {
    ps.Add: lambda i, g, z, *terms: g,
    ps.Sub: lambda i, g, z, x, y: neg(g) if i else g,
    ps.Neg: lambda i, g, z, x: neg(g),
    ps.Mul: _product,
    ps.TrueDiv: lambda i, g, z, x, y: neg(mul(div(g, y), z)) if i else div(g, y),
    ps.Reciprocal: lambda i, g, z, x: neg(mul(g, sqr(z))),
    ps.Sqr: lambda i, g, z, x: mul(2, g, x),
    ps.Sqrt: lambda i, g, z, x: div(mul(0.5, g), switch(equal(z, 0), np.inf, z)),
    ps.Pow: _power,
    ps.Exp: lambda i, g, z, x: mul(g, z),
    ps.Log: lambda i, g, z, x: div(g, x),
    ps.Log1p: lambda i, g, z, x: div(g, add(1, x)),
    ps.Clip: _clip,
    ps.Cast: lambda i, g, z, x: g,
    ps.Identity: lambda i, g, z, x: g,
    ps.Second: lambda i, g, z, like, x: g if i else None,
    ps.Switch: lambda i, g, z, c, x, y: switch(c, *((g, 0), (0, g))[i - 1]) if i else None,
    scalar_math.Softplus: lambda i, g, z, x: mul(g, sigmoid(x)),
    scalar_math.Sigmoid: lambda i, g, z, x: mul(g, z, sigmoid(neg(x))),
    scalar_math.Log1mexp: lambda i, g, z, x: neg(div(g, build(pt.expm1, neg(x)))),
    scalar_math.GammaLn: lambda i, g, z, x: mul(g, build(pt.psi, x)),
    scalar_math.GammaInc: _incomplete_gamma,
    scalar_math.GammaIncC: partial(_incomplete_gamma, sign=-1),
    scalar_math.BetaInc: _incomplete_beta,
    LogNdtr: _log_ndtr,
}
