"""The builders' own random variables.

They are classes of this module rather than `pm.CustomDist`, whose densities do not survive
pickling. PyMC's Bernoulli, Categorical and OrderedLogistic go through probabilities that round to
0 or 1.
"""

import math
from functools import lru_cache
from typing import Any, override

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.continuous import FlatRV, TruncatedNormalRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.distributions.transforms import Interval
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from pymc_laplace.compat import (
    register_default_transform,
    register_log_density,
    register_support_point,
)
from pymc_laplace.models.curves import Normal
from pymc_laplace.models.links import Link
from pymc_laplace.truncated import truncated_normal


class BuiltRV(SymbolicRandomVariable):
    """A distribution given by `draw` and `logp`, which may depend on hashable `options`."""

    options: tuple = ()

    @classmethod
    def make(cls, *parameters: Any, options: tuple = (), size: Any = None, rng: Any = None) -> Any:
        """Return a new random variable."""
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        inputs = [rng, size, *map(pt.as_tensor_variable, parameters)]
        return _op(cls, options, tuple(v.type for v in inputs))(*inputs)  # type: ignore[arg-type]

    @classmethod
    def core_shapes(cls, options: tuple) -> str:
        """Return the parameters' and the value's core dimensions, as "(a),()->(a)"."""
        raise NotImplementedError

    @classmethod
    def draw(cls, options: tuple, rng: Any, size: Any, *parameters: Any) -> tuple[Any, Any]:
        """Return the next generator and a draw."""
        raise NotImplementedError

    def logp(self, value: TensorVariable, *parameters: Any) -> TensorVariable:
        """Return the log density."""
        raise NotImplementedError

    def start(self, rv: TensorVariable, *parameters: Any) -> TensorVariable:
        """Return a point of the support."""
        return pt.zeros_like(rv)

    @override
    def rebuild_rv(self, *parameters: Any, **keywords: Any) -> Any:
        return self.make(*parameters, options=self.options, **keywords)


@lru_cache(maxsize=64)
def _op(kind: type[BuiltRV], options: tuple, types: tuple) -> BuiltRV:
    """Return the op for inputs of these types. Making one takes longer than a small fit."""
    inputs = [input_type() for input_type in types]
    before, after = kind.core_shapes(options).split("->")
    signature = f"[rng],[size],{before}->[rng],{after}"
    op = kind(inputs, list(kind.draw(options, *inputs)), extended_signature=signature)
    op.options = options
    return op


@register_log_density(BuiltRV)
def _built_logp(op: BuiltRV, values: Any, rng: Any, size: Any, *parameters: Any, **_: Any) -> Any:
    return op.logp(values[0], *parameters)


@register_support_point(BuiltRV)
def _built_start(op: BuiltRV, rv: Any, rng: Any, size: Any, *parameters: Any) -> Any:
    return op.start(rv, *parameters)


def _batch(size: Any) -> tuple:
    return () if rv_size_is_none(size) else tuple(size)


def weighted_logp(link: Link, y: Any, eta: Any, given: dict[str, Any]) -> TensorVariable:
    """Return each row's log-likelihood, times its weight."""
    logp = link.logp(y, eta, given)
    return given["weights"] * logp if "weights" in given else logp


class OutcomeRV(BuiltRV):
    """A row's class or count. The options are the link, then the names of what it is given."""

    name = "outcome"
    _print_name = ("Outcome", r"\operatorname{Outcome}")

    @override
    @classmethod
    def core_shapes(cls, options: tuple) -> str:
        link, *names = options
        shapes = ["(c)" if name == "cutpoints" else "()" for name in names]
        return ",".join(["(k)" if link.by_class else "()", *shapes]) + "->()"

    @override
    @classmethod
    def draw(cls, options: tuple, rng: Any, size: Any, *parameters: Any) -> tuple[Any, Any]:
        (link, *names), (eta, *given) = options, parameters
        size = eta.shape[: eta.ndim - link.by_class] if rv_size_is_none(size) else size
        return link.draw(eta, dict(zip(names, given, strict=True)), size, rng)

    @override
    def logp(self, value: TensorVariable, *parameters: Any) -> TensorVariable:
        (link, *names), (eta, *given) = self.options, parameters
        return weighted_logp(link, value, eta, dict(zip(names, given, strict=True)))


def along_features(beta: Any, diagonal: Any, left: Any, right: Any, by_class: bool) -> Any:
    """Return (diag(diagonal) + left @ right) @ beta, whose last axis may be that of the classes."""
    if by_class:
        return along_features(beta.mT, diagonal, left, right, False).mT
    if not left.type.shape[1]:
        return diagonal * beta
    return diagonal * beta + pt.dot(pt.dot(beta, right.T), left.T)


class StandardisedNormalRV(BuiltRV):
    """A normal that a diagonal plus low-rank matrix makes standard; the option is its `classes`.

    With a dimension for the classes, a feature's coefficients are differences from the baseline
    of independent normals, one for each class, so that no class is special.
    """

    name = "standardised_normal"
    _print_name = ("StandardisedNormal", r"\operatorname{StandardisedNormal}")

    @override
    @classmethod
    def core_shapes(cls, options: tuple) -> str:
        return "(f),(f,r),(r,f),(f,r),()->" + ("(f,c)" if options else "(f)")

    @override
    @classmethod
    def draw(cls, options: tuple, rng: Any, size: Any, *parameters: Any) -> tuple[Any, Any]:
        diagonal, _, right, inverse_left, _ = parameters
        shape = (*_batch(size), *diagonal.type.shape, *options)
        rng, z = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
        z = (z[..., 1:] - z[..., :1]) / math.sqrt(2) if options else z
        return rng, along_features(z, 1 / diagonal, inverse_left, right / diagonal, bool(options))

    @override
    def logp(self, value: TensorVariable, *parameters: Any) -> TensorVariable:
        diagonal, left, right, _, log_det = parameters
        z = along_features(value, diagonal, left, right, bool(self.options))
        features = diagonal.type.shape[0]
        constant = log_det - features * math.log(2 * math.pi) / 2
        if not self.options:
            return constant - pt.sum(pt.sqr(z), axis=-1) / 2
        # The differences have covariance (I + 11ᵀ) / 2, which this whitens.
        (classes,) = self.options
        z -= z.sum(axis=-1, keepdims=True) * ((1 - classes**-0.5) / (classes - 1))
        spread = features * (math.log(classes) - (classes - 1) * math.log(2)) / 2
        return (classes - 1) * constant - spread - pt.sum(pt.sqr(z), axis=(-2, -1))


class SortedNormalRV(BuiltRV):
    """Independent centred normals, given that they are in order. The option is their number."""

    name = "sorted_normal"
    _print_name = ("SortedNormal", r"\operatorname{SortedNormal}")

    @override
    @classmethod
    def core_shapes(cls, options: tuple) -> str:
        return "()->(c)"

    @override
    @classmethod
    def draw(cls, options: tuple, rng: Any, size: Any, *parameters: Any) -> tuple[Any, Any]:
        rng, z = pt.random.normal(size=(*_batch(size), *options), rng=rng, return_next_rng=True)
        return rng, parameters[0] * pt.sort(z, axis=-1)

    @override
    def logp(self, value: TensorVariable, *parameters: Any) -> TensorVariable:
        (count,), (sd,) = self.options, parameters
        constant = math.lgamma(count + 1) - count * pt.log(sd * math.sqrt(2 * math.pi))
        return constant - pt.sum(pt.sqr(value / sd), axis=-1) / 2

    @override
    def start(self, rv: TensorVariable, *parameters: Any) -> TensorVariable:
        return pt.zeros_like(rv) + _evenly_spaced(*self.options)


class SortedFlatRV(FlatRV):
    """A flat vector that starts in order; a model with an `initval` cannot be copied."""


@register_support_point(SortedFlatRV)
def _sorted_start(op: SortedFlatRV, rv: TensorVariable, *inputs: Any) -> TensorVariable:
    return pt.zeros_like(rv) + _evenly_spaced(rv.type.shape[-1])


def _evenly_spaced(count: int) -> np.ndarray:
    """Return cutpoints that make the classes equally likely under the logit link."""
    share = np.arange(1, count + 1) / (count + 1)
    return np.log(share / (1 - share))


class LatentNormalRV(TruncatedNormalRV):
    """A truncated normal, any of whose bounds may be infinite."""

    @classmethod
    def rng_fn(cls, rng: Any, mu: Any, sigma: Any, lower: Any, upper: Any, size: Any) -> Any:
        """Draw without SciPy's slow `truncnorm`."""
        mu = mu if size is None else np.broadcast_to(mu, size)
        return truncated_normal(rng, mu, sigma, lower, upper)


class LatentNormal(pm.TruncatedNormal):
    """`pm.TruncatedNormal`, whose own gradient is NaN where a bound is infinite."""

    rv_op = LatentNormalRV()

    def logp(value: Any, mu: Any, sigma: Any, lower: Any, upper: Any) -> TensorVariable:
        """Return the normal log density less the log probability of the interval."""
        ends = ((pt.clip(end, -1e6, 1e6) - mu) / sigma for end in (lower, upper))
        logp = pm.logp(pm.Normal.dist(mu, sigma), value) - Normal().log_interval(*ends)
        return pt.switch((value < lower) | (value > upper), -np.inf, logp)


def _bounds(*inputs: Any) -> tuple[Any, Any]:
    return inputs[-2], inputs[-1]


@register_default_transform(LatentNormalRV)
def _latent_transform(op: LatentNormalRV, rv: TensorVariable) -> Interval:
    # PyMC's own holds a closure, which cannot be pickled.
    return Interval(bounds_fn=_bounds)
