"""The two distribution functions behind the links, for graphs and for NumPy."""

import math
from abc import ABC, abstractmethod
from typing import Any, override

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy import special

from pymc_laplace.backend.special import log_ndtr

# exp(-40) is lost beside 1, and far beyond it the derivatives of log(1 - exp(x)) overflow.
_NEGLIGIBLE = -40.0


def _log_one_less_exp(x: TensorVariable) -> TensorVariable:
    return pt.log(-pt.expm1(pt.maximum(x, _NEGLIGIBLE)))


class Curve(ABC):
    """A distribution function F that is symmetric about zero."""

    name: str
    #: The prior sd of a standardised coefficient.
    prior_scale: float
    #: The largest size of the third derivative of F.
    roughness: float

    @abstractmethod
    def log_cdf(self, x: TensorVariable) -> TensorVariable:
        """Return log F(x) in a graph."""

    @abstractmethod
    def log_interval(self, lower: TensorVariable, upper: TensorVariable) -> TensorVariable:
        """Return log(F(upper) - F(lower)) for finite ends, in a graph. It is concave in the two."""

    @abstractmethod
    def noise(self, size: Any, rng: Any) -> tuple[Any, TensorVariable]:
        """Return the next generator and draws from F, in a graph."""

    @abstractmethod
    def cdf(self, x: np.ndarray) -> np.ndarray:
        """Overwrite x with F(x)."""

    @abstractmethod
    def derivatives(self, x: np.ndarray) -> list[np.ndarray]:
        """Return F(x) and its first three derivatives."""


class Logistic(Curve):
    """The curve of the logit link."""

    name = "logit"
    prior_scale = 2.5  # as in rstanarm
    roughness = 1 / 8

    @override
    def log_cdf(self, x: TensorVariable) -> TensorVariable:
        return -pt.softplus(-x)

    @override
    def log_interval(self, lower: TensorVariable, upper: TensorVariable) -> TensorVariable:
        # σ(b) - σ(a) = σ(b) σ(-a) (1 - exp(a - b))
        return _log_one_less_exp(lower - upper) - pt.softplus(-upper) - pt.softplus(lower)

    @override
    def noise(self, size: Any, rng: Any) -> tuple[Any, TensorVariable]:
        return pt.random.logistic(0.0, 1.0, size=size, rng=rng, return_next_rng=True)

    @override
    def cdf(self, x: np.ndarray) -> np.ndarray:
        # Several times faster than scipy's expit; overflow gives the right limit.
        with np.errstate(over="ignore"):
            np.exp(np.negative(x, out=x), out=x)
        x += 1
        return np.reciprocal(x, out=x)

    @override
    def derivatives(self, x: np.ndarray) -> list[np.ndarray]:
        p = self.cdf(x.copy())
        density = p * (1 - p)
        return [p, density, density * (1 - 2 * p), density * (1 - 6 * density)]


class Normal(Curve):
    """The curve of the probit link."""

    name = "probit"
    # A probit coefficient is about 1.6 times smaller than the logit one of the same curve.
    prior_scale = 2.5 / 1.6
    roughness = 0.4

    @override
    def log_cdf(self, x: TensorVariable) -> TensorVariable:
        return log_ndtr(x)

    @override
    def log_interval(self, lower: TensorVariable, upper: TensorVariable) -> TensorVariable:
        # Mirrored into the lower tail, where log Φ keeps its precision.
        is_high = lower + upper > 0
        high = log_ndtr(pt.switch(is_high, -lower, upper))
        return high + _log_one_less_exp(log_ndtr(pt.switch(is_high, -upper, lower)) - high)

    @override
    def noise(self, size: Any, rng: Any) -> tuple[Any, TensorVariable]:
        return pt.random.normal(0.0, 1.0, size=size, rng=rng, return_next_rng=True)

    @override
    def cdf(self, x: np.ndarray) -> np.ndarray:
        return special.ndtr(x, out=x)

    @override
    def derivatives(self, x: np.ndarray) -> list[np.ndarray]:
        density = np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
        return [special.ndtr(x), density, -x * density, (x**2 - 1) * density]
