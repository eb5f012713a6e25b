"""The observed variable of the regression builders, and the latent probit's `z`."""

from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.continuous import TruncatedNormalRV
from pymc.distributions.dist_math import binomln
from pytensor.tensor import TensorVariable

from pymc_laplace.backend.special import log_ndtr
from pymc_laplace.models.blueprint import Link
from pymc_laplace.truncated import truncated_normal


def add_likelihood(
    link: Link, eta: TensorVariable, data: dict[str, TensorVariable], lazy: bool
) -> None:
    """Add "y" to the model in context, given the linear predictor and the row arguments."""
    names = tuple(name for name in ("trials", "weights") if name in data)
    arguments = [data[name] for name in names]
    if lazy:
        # PyMC would load an observed variable's values to put them in the result.
        pm.Potential("y", _logp(link, names, data["y"], eta, *arguments))
        return
    # Not Bernoulli or Categorical, whose densities go through probabilities that round to 0 or 1.
    pm.CustomDist(
        "y",
        eta,
        *arguments,
        dist=partial(_draw, link, names),
        logp=partial(_logp, link, names),
        signature=",".join(["(k)" if link == "softmax" else "()", *["()"] * len(names)]) + "->()",
        class_name=link.title(),
        observed=data["y"],
        dims="observation",
        # Sized by the predictor, so that new rows need no new labels.
        shape=eta.shape[:1],
    )


def add_latent(eta: TensorVariable, y: TensorVariable) -> None:
    """Add `z` given y; its density times that of "y" is the joint density of Albert and Chib."""
    lower, upper = pt.switch(y, 0.0, -np.inf), pt.switch(y, np.inf, 0.0)
    HalfLineNormal("z", eta, 1.0, lower=lower, upper=upper, dims="observation")


def _logp(
    link: Link, names: tuple[str, ...], y: TensorVariable, eta: TensorVariable, *arguments: Any
) -> TensorVariable:
    given = dict(zip(names, arguments, strict=True))
    log_cdf = log_ndtr if link == "probit" else lambda x: -pt.softplus(-x)
    if link == "softmax":
        logp = pt.take_along_axis(pt.special.log_softmax(eta, axis=-1), y[:, None], axis=-1)[:, 0]
    elif "trials" in given:
        trials = given["trials"]
        logp = binomln(trials, y) + y * log_cdf(eta) + (trials - y) * log_cdf(-eta)
    else:
        # NaN, rather than a wrong density, if `pm.set_data` is given labels instead of codes.
        sign = pt.switch(pt.eq(y, 0) | pt.eq(y, 1), 2.0 * y - 1, np.nan)
        logp = log_cdf(sign * eta)
    return given["weights"] * logp if "weights" in given else logp


def _draw(link: Link, names: tuple[str, ...], eta: TensorVariable, *arguments: Any) -> Any:
    *values, size = arguments
    if link == "softmax":
        return pm.Categorical.dist(logit_p=eta, size=size)
    p = pt.exp(log_ndtr(eta)) if link == "probit" else pt.sigmoid(eta)
    trials = dict(zip(names, values, strict=True)).get("trials", 1)
    return pm.Binomial.dist(trials, p, size=size)


class HalfLineNormalRV(TruncatedNormalRV):
    """A truncated normal with the bounds (0, inf) or (-inf, 0), element by element."""

    @classmethod
    def rng_fn(cls, rng: Any, mu: Any, sigma: Any, lower: Any, upper: Any, size: Any) -> Any:
        """Draw without SciPy's slow `truncnorm`."""
        mu = mu if size is None else np.broadcast_to(mu, size)
        return truncated_normal(rng, mu, sigma, lower, upper)


class HalfLineNormal(pm.TruncatedNormal):
    """`pm.TruncatedNormal` on half lines; its own gradient is NaN where a bound is infinite."""

    rv_op = HalfLineNormalRV()

    def logp(value: Any, mu: Any, sigma: Any, lower: Any, upper: Any) -> TensorVariable:
        """Return the normal log density less the log probability of the half line."""
        sign = pt.switch(upper > 0, 1, -1)
        logp = pm.logp(pm.Normal.dist(mu, sigma), value) - log_ndtr(sign * mu / sigma)
        return pt.switch(sign * value < 0, -np.inf, logp)
