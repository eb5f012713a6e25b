"""How a row's scores become the probabilities of its classes, in a graph and in NumPy.

In NumPy, scores have the shape (row, contrast, sample), with a contrast for each class but the
first.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import binomln
from pytensor.tensor import TensorVariable

from pymc_laplace.models.curves import Curve, Logistic, Normal

#: Any of "trials", "weights" and "cutpoints".
type Given = Mapping[str, TensorVariable]

# The width of an outermost class. Infinite ends would make derivatives NaN.
_FAR = 1e6


@dataclass(frozen=True)
class Link:
    """Two classes, with P(y = 1) = F(score). Subclasses take more."""

    name: str
    curve: Curve

    is_binary: ClassVar[bool] = True
    #: Whether `beta` and the effects have a dimension for the classes.
    by_class: ClassVar[bool] = False
    is_ordinal: ClassVar[bool] = False
    is_generative: ClassVar[bool] = False

    def __reduce__(self) -> tuple:
        return link_named, (self.name,)

    @property
    def has_odds(self) -> bool:
        """Whether coefficients are in log odds."""
        return isinstance(self.curve, Logistic) and not self.is_generative

    def logp(self, y: TensorVariable, eta: TensorVariable, given: Given) -> TensorVariable:
        """Return each row's log-likelihood, before any weight."""
        log_cdf = self.curve.log_cdf
        if (trials := given.get("trials")) is not None:
            return binomln(trials, y) + y * log_cdf(eta) + (trials - y) * log_cdf(-eta)
        # NaN, rather than a wrong density, if `pm.set_data` is given labels instead of codes.
        return log_cdf(pt.switch(pt.eq(y, 0) | pt.eq(y, 1), 2.0 * y - 1, np.nan) * eta)

    def draw(self, eta: TensorVariable, given: Given, size: Any, rng: Any) -> tuple[Any, Any]:
        """Return the next generator and outcomes, in a graph."""
        p = pt.exp(self.curve.log_cdf(eta))
        trials = given.get("trials", 1)
        return pt.random.binomial(trials, p, size=size, rng=rng, return_next_rng=True)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Turn scores into probabilities of shape (row, outcome, sample)."""
        return self.curve.cdf(np.concatenate([-scores, scores], axis=1))

    def rarer_probability(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Overwrite one contrast's scores with the probability of each row's less likely class.

        Also flag the rows in which that is the baseline. The other class's probability is one less
        this with no loss of digits; the reverse would round a small probability to zero.
        """
        is_baseline = scores[:, 0] > 0
        scores *= np.where(is_baseline, -1.0, 1.0)[:, None]
        return self.curve.cdf(scores), is_baseline


class Softmax(Link):
    """Unordered classes, with P(y = c) ∝ exp(score of c) and a score of zero for the first."""

    is_binary = False
    by_class = True

    @override
    def logp(self, y: TensorVariable, eta: TensorVariable, given: Given) -> TensorVariable:
        return pt.take_along_axis(pt.special.log_softmax(eta, axis=-1), y[:, None], axis=-1)[:, 0]

    @override
    def draw(self, eta: TensorVariable, given: Given, size: Any, rng: Any) -> tuple[Any, Any]:
        p = pt.special.softmax(eta, axis=-1)
        return pt.random.categorical(p, size=size, rng=rng, return_next_rng=True)

    @override
    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        rows, contrasts, samples = scores.shape
        largest = scores.max(axis=1, initial=0)
        probabilities = np.empty((rows, contrasts + 1, samples))
        np.negative(largest, out=probabilities[:, 0])
        np.subtract(scores, largest[:, None], out=probabilities[:, 1:])
        np.exp(probabilities, out=probabilities)
        probabilities *= np.reciprocal(probabilities.sum(axis=1, keepdims=True))
        return probabilities


class Generative(Softmax):
    """Bayes' rule, which is a softmax of log joint densities."""

    is_generative = True


class Ordinal(Link):
    """Ordered classes, with P(y > k) = F(x'β - cutpoint k) (McCullagh, 1980)."""

    is_binary = False
    is_ordinal = True

    @staticmethod
    def interval(y: TensorVariable, cutpoints: TensorVariable) -> tuple[Any, Any]:
        """Return the ends of each row's class on the latent scale."""
        edges = pt.concatenate([cutpoints[:1] - _FAR, cutpoints, cutpoints[-1:] + _FAR])
        return edges[:-1][y], edges[1:][y]

    @override
    def logp(self, y: TensorVariable, eta: TensorVariable, given: Given) -> TensorVariable:
        lower, upper = self.interval(y, given["cutpoints"])
        return self.curve.log_interval(lower - eta, upper - eta)

    @override
    def draw(self, eta: TensorVariable, given: Given, size: Any, rng: Any) -> tuple[Any, Any]:
        rng, noise = self.curve.noise(size, rng)
        return rng, ((eta + noise)[..., None] > given["cutpoints"]).sum(axis=-1)

    @override
    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        above, below = self.curve.cdf(scores.copy()), self.curve.cdf(-scores)
        # The difference of whichever tails are small, so that no digits are lost.
        between = np.where(scores[:, 1:] > 0, np.diff(below, axis=1), -np.diff(above, axis=1))
        return np.concatenate([below[:, :1], between, above[:, -1:]], axis=1)


_LINKS = [
    Link("logit", Logistic()),
    Link("probit", Normal()),
    Softmax("softmax", Logistic()),
    Ordinal("ordinal logit", Logistic()),
    Ordinal("ordinal probit", Normal()),
    Generative("generative", Logistic()),
]


def link_named(name: str) -> Link:
    """Return the link of this name."""
    return {link.name: link for link in _LINKS}[name]
