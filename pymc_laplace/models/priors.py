"""The three kinds of prior on `beta`."""

import numbers
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size, rv_size_is_none
from pytensor.tensor import TensorVariable

from pymc_laplace.models.centring import Centring, centre_features
from pymc_laplace.models.design import Design

# The prior sd of a standardised coefficient: 2.5 in log odds, as in rstanarm. A probit coefficient
# is about 1.6 times smaller than the logit one that gives the same curve.
PRIOR_SCALE = {"logit": 2.5, "softmax": 2.5, "probit": 2.5 / 1.6}


def add_coefficients(design: Design, prior_precision: float | None, prior: Any) -> TensorVariable:
    """Add `beta` to the model in context."""
    blueprint = design.blueprint
    sizes = {"feature": len(blueprint.features)}
    if blueprint.link == "softmax":
        sizes["class"] = len(blueprint.classes) - 1
    dims, shape = tuple(sizes), tuple(sizes.values())

    if prior is not None:
        if prior_precision is not None:
            raise ValueError("Give prior= or prior_precision=, not both.")
        return pm.modelcontext(None).register_rv(_resize(prior, sizes), "beta", dims=dims)
    if prior_precision is None:
        return _add_default(design, dims, shape)
    if not (isinstance(prior_precision, numbers.Real) and 0 <= float(prior_precision) < np.inf):
        raise ValueError(
            f"prior_precision must be one finite number, 0 or more, not {prior_precision!r}. "
            "For a scale per coefficient, use prior=pm.Normal.dist(0, scales)."
        )
    if prior_precision == 0:
        return pm.Flat("beta", dims=dims, shape=shape)
    return pm.Normal("beta", 0.0, np.float64(prior_precision) ** -0.5, dims=dims, shape=shape)


def _add_default(design: Design, dims: tuple[str, ...], shape: tuple[int, ...]) -> TensorVariable:
    """Add a normal prior on the coefficients of centred, scaled columns, in the user's units.

    The standardised coefficients are `scale * beta + anchor * (centre @ beta)`, where `anchor`
    marks the intercept. With several classes, each is distributed as a difference of independent
    normals, one per class, so that no class is special. Where features are products, or indicators
    stand in for the intercept, a matrix does the centring instead.
    """
    moments, blueprint = design.moments, design.blueprint
    centre, spread, anchor = moments.mean, moments.spread, moments.ones
    variance = moments.squares / moments.weight
    if blueprint.intercept:
        centre, spread, anchor = np.r_[1, centre], np.r_[1, spread], np.r_[True, anchor]
        variance = np.r_[0, variance]
    anchor = anchor & (np.cumsum(anchor) == 1)
    about_zero = np.hypot(spread, centre)
    # The data say nothing of a constant column's units; take it for an indicator.
    spread = np.where(anchor, 1, np.where(spread > 0, spread, 0.5))
    centring = centre_features(
        blueprint.encoding, blueprint.features, anchor, centre, variance, spread
    )
    if centring is not None:
        centre, spread = np.zeros_like(centre), centring.spread
    elif not anchor.any():
        # With no intercept, a column's origin is part of the model.
        spread = np.where(about_zero > 0, about_zero, spread)
    sd = PRIOR_SCALE[blueprint.link]
    scale, centre = spread / sd, np.where(anchor, 0, centre) / sd
    if len(shape) == 2:
        scale, anchor = scale[:, None], anchor[:, None]
    core = "f,c" if len(shape) == 2 else "f"
    return pm.CustomDist(
        "beta",
        np.broadcast_to(scale, shape),
        anchor.astype(np.float64),
        centre,
        dist=partial(_default_draw, centring),
        logp=partial(_default_logp, centring),
        support_point=lambda rv, *_: pt.zeros_like(rv),
        signature=f"({core}),({core.replace('c', 'one')}),(f)->({core})",
        class_name="StandardisedNormal",
        dims=dims,
    )


def _default_logp(
    centring: Centring | None,
    beta: TensorVariable,
    scale: TensorVariable,
    anchor: TensorVariable,
    centre: TensorVariable,
) -> TensorVariable:
    if centring is not None:
        beta = _multiply(centring.forward, beta, scale.ndim)
    core = tuple(range(-scale.ndim, 0))
    standardised = scale * beta + anchor * _along_features(centre, beta, scale.ndim)
    squares = pt.sum(standardised**2, axis=core)
    # The map is triangular, so its determinant is the product of the scales.
    constant = pt.sum(pt.log(scale) - np.log(2 * np.pi) / 2)
    if scale.ndim == 1:
        return constant - squares / 2
    # A feature's contrasts with the baseline have covariance (I + 11ᵀ) / 2.
    features, contrasts = scale.type.shape
    log_det = np.log(contrasts + 1) - contrasts * np.log(2)
    shared = pt.sum(standardised.sum(axis=-1) ** 2, axis=-1) / (contrasts + 1)
    return constant - features * log_det / 2 - (squares - shared)


def _default_draw(
    centring: Centring | None,
    scale: TensorVariable,
    anchor: TensorVariable,
    centre: TensorVariable,
    size: TensorVariable,
) -> TensorVariable:
    batch = () if rv_size_is_none(size) else tuple(size)
    if scale.ndim == 1:
        standardised = pm.Normal.dist(shape=(*batch, *scale.type.shape))
    else:
        features, contrasts = scale.type.shape
        by_class = pm.Normal.dist(0, np.sqrt(0.5), shape=(*batch, features, contrasts + 1))
        standardised = by_class[..., 1:] - by_class[..., :1]
    uncentred = standardised / scale
    if centring is not None:
        return _multiply(centring.backward, uncentred, scale.ndim)
    return uncentred - anchor * _along_features(centre, uncentred, scale.ndim) / scale


def _multiply(matrix: np.ndarray, beta: TensorVariable, ndim: int) -> TensorVariable:
    """Return `matrix @ beta` along the feature axis, which is `ndim` from the end."""
    return pt.dot(beta, matrix.T) if ndim == 1 else pt.dot(beta.mT, matrix.T).mT


def _along_features(centre: TensorVariable, beta: TensorVariable, ndim: int) -> TensorVariable:
    """Return `centre @ beta`, keeping the feature axis, which is `ndim` from the end."""
    return pt.sum(pt.shape_padright(centre, ndim - 1) * beta, axis=-ndim, keepdims=True)


def _resize(prior: Any, sizes: dict[str, int]) -> TensorVariable:
    """Return a fresh copy of the user's distribution, with the shape of `beta`."""
    op = getattr(getattr(prior, "owner", None), "op", None)
    if not hasattr(op, "ndim_supp") or prior.name is not None or prior.dtype.startswith("int"):
        raise TypeError(
            "prior= takes a continuous PyMC distribution made with .dist(), such as "
            f"pm.StudentT.dist(nu=3, sigma=2.5), not {prior!r}."
        )
    shape = tuple(sizes.values())
    given = prior.type.shape
    if None in given:
        given = tuple(prior.shape.eval(mode="FAST_COMPILE").tolist())
    batch = len(shape) - op.ndim_supp  # type: ignore[union-attr]
    padded = (1,) * (len(shape) - len(given)) + given
    if len(given) > len(shape) or any(
        have != want and (have != 1 or axis >= batch)
        for axis, (have, want) in enumerate(zip(padded, shape, strict=True))
    ):
        raise ValueError(
            f"prior= has shape {given}, which does not broadcast to that of beta, {sizes}. The "
            "features are the intercept, if there is one, and then the encoded columns."
        )
    return change_dist_size(prior, shape[:batch])
