"""The priors on `beta` and on an ordinal model's cutpoints."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import ordered
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor import TensorVariable

from pymc_laplace.data.columns import examples
from pymc_laplace.models.blueprint import Blueprint, smooth_stem, stem
from pymc_laplace.models.centring import Whitening, whiten
from pymc_laplace.models.design import Design
from pymc_laplace.models.distributions import (
    SortedFlatRV,
    SortedNormalRV,
    StandardisedNormalRV,
    along_features,
)

# The horseshoe's prior guess at the share of coefficients that are far from zero.
_RELEVANT_SHARE = 0.1
# Its slab is a Student t with this many degrees of freedom.
_SLAB_FREEDOM = 4


def add_coefficients(
    design: Design, prior_precision: float | None, prior: Any
) -> tuple[TensorVariable | None, TensorVariable | None]:
    """Add `beta` and, if it is ordinal, `cutpoints` to the model in context."""
    blueprint, is_horseshoe = design.blueprint, isinstance(prior, str)
    _check_options(prior_precision, prior)
    link = blueprint.link
    constant = blueprint.intercept or link.is_ordinal
    whitening = whiten(blueprint.encoding, design.moments, constant, by_level=not is_horseshoe)
    if link.is_ordinal:
        centre, whitening = whitening.split_first()
    whitening = whitening.scaled(1 / link.curve.prior_scale)

    sizes = beta_sizes(blueprint)
    options = {"dims": tuple(sizes), "shape": tuple(sizes.values())}
    if not blueprint.features:
        beta = None
    elif prior_precision == 0:
        beta = pm.Flat("beta", **options)
    elif prior_precision is not None:
        beta = pm.Normal("beta", 0.0, np.float64(prior_precision) ** -0.5, **options)
    elif is_horseshoe:
        beta = _add_horseshoe(design, whitening)
    elif prior is None or isinstance(prior, Mapping):
        by_term = {k: v for k, v in (prior or {}).items() if k not in scale_names(blueprint)}
        beta = _add_by_term(blueprint, whitening, by_term) if by_term else None
        beta = _add_default(blueprint, whitening) if beta is None else beta
    else:
        beta = add_given("beta", prior, sizes)
    if not link.is_ordinal:
        return beta, None
    shift = 0.0 if beta is None else pt.dot(centre, beta)
    return beta, _add_cutpoints(blueprint, shift, flat=prior_precision == 0)


def beta_sizes(blueprint: Blueprint) -> dict[str, int]:
    """Return the dimensions of `beta`."""
    by_class = {"class": len(blueprint.classes) - 1} if blueprint.link.by_class else {}
    return {"feature": len(blueprint.features), **by_class}


def scale_names(blueprint: Blueprint) -> list[str]:
    """Name the standard deviations that a dict of priors may set."""
    stems = [*(g.dim for g in blueprint.groups), *map(smooth_stem, blueprint.encoding.smooths)]
    return [f"{name}_sd" for name in stems]


def add_given(name: str, prior: Any, sizes: dict[str, int]) -> TensorVariable:
    """Add a fresh copy of the user's distribution, broadcast to these dimensions."""
    op: Any = getattr(getattr(prior, "owner", None), "op", None)
    if not hasattr(op, "ndim_supp") or prior.name is not None or prior.dtype.startswith("int"):
        raise TypeError(
            "prior= takes a continuous PyMC distribution made with .dist(), such as "
            "pm.StudentT.dist(nu=3, sigma=2.5), a dict of them, 'horseshoe' or an earlier result, "
            f"not {prior!r}."
        )
    shape = tuple(sizes.values())
    given = prior.type.shape
    if None in given:
        given = tuple(prior.shape.eval(mode="FAST_COMPILE").tolist())
    batch = len(shape) - op.ndim_supp
    padded = (1,) * (len(shape) - len(given)) + given
    if len(given) > len(shape) or any(
        have != want and (have != 1 or axis >= batch)
        for axis, (have, want) in enumerate(zip(padded, shape, strict=True))
    ):
        raise ValueError(
            f"prior= has shape {given}, which does not broadcast to that of {name}, {sizes}. The "
            "features are the intercept, if there is one, and then the encoded columns."
        )
    rv = change_dist_size(prior, shape[:batch])
    return pm.modelcontext(None).register_rv(rv, name, dims=tuple(sizes) or None)


def _check_options(precision: Any, prior: Any) -> None:
    if prior is not None and precision is not None:
        raise ValueError("Give prior= or prior_precision=, not both.")
    if isinstance(prior, str) and prior != "horseshoe":
        raise ValueError(f"prior is {prior!r}; the one prior with a name is 'horseshoe'.")
    if precision is not None and not (
        isinstance(precision, numbers.Real) and 0 <= float(precision) < np.inf
    ):
        raise ValueError(
            f"prior_precision must be one finite number, 0 or more, not {precision!r}. "
            "For a scale per coefficient, use prior=pm.Normal.dist(0, scales)."
        )


def _add_default(blueprint: Blueprint, whitening: Whitening) -> TensorVariable:
    """Add a normal prior on the coefficients of centred, scaled columns, in the user's units."""
    parts = (whitening.diagonal, whitening.left, whitening.right, whitening.inverse().left)
    classes = (len(blueprint.classes),) * blueprint.link.by_class
    rv = StandardisedNormalRV.make(*parts, np.float64(whitening.log_det), options=classes)
    return pm.modelcontext(None).register_rv(rv, "beta", dims=tuple(beta_sizes(blueprint)))


def _add_standard(blueprint: Blueprint, rows: np.ndarray) -> TensorVariable:
    """Add standardised coefficients for the flagged features, with no class special."""
    model = pm.modelcontext(None)
    model.add_coord("standard_feature", np.array(blueprint.features)[rows].tolist())
    if not blueprint.link.by_class:
        return pm.Normal("beta_standard", dims="standard_feature", shape=int(rows.sum()))
    count = len(blueprint.classes) - 1
    z = pm.Normal("beta_standard", dims=("standard_feature", "class"), shape=(rows.sum(), count))
    return pt.dot(z, np.linalg.cholesky((np.eye(count) + 1) / 2).T)


def _add_beta(blueprint: Blueprint, whitening: Whitening, z: TensorVariable) -> TensorVariable:
    """Add the `beta` whose standardised coefficients are z."""
    inverse = whitening.inverse()
    parts = map(pt.as_tensor, (inverse.diagonal, inverse.left, inverse.right))
    beta = along_features(z, *parts, blueprint.link.by_class)  # type: ignore[call-arg]
    return pm.Deterministic("beta", beta, dims=tuple(beta_sizes(blueprint)))


def _add_by_term(blueprint: Blueprint, whitening: Whitening, priors: Mapping) -> TensorVariable:
    """Give some coefficients their own priors, in the user's units, and the rest the default."""
    model, features = pm.modelcontext(None), np.array(blueprint.features)
    terms = np.array(["Intercept"] * blueprint.intercept + blueprint.encoding.terms)
    by_class = {dim: size for dim, size in beta_sizes(blueprint).items() if dim == "class"}
    pieces, order, given = [], [], np.zeros(len(features), dtype=bool)
    for key, prior in priors.items():
        rows = _find_term(key, features, terms, blueprint)
        if (rows & given).any():
            raise ValueError(f"prior= covers {examples(features[rows & given])} twice.")
        name = f"beta_{stem(key)}"
        while name == "beta_standard" or name in model.named_vars:
            name += "_"
        model.add_coord(f"{name}_feature", features[rows].tolist())
        pieces.append(add_given(name, prior, {f"{name}_feature": int(rows.sum()), **by_class}))
        order += np.flatnonzero(rows).tolist()
        given |= rows
    if not given.all():
        pieces.append(_add_standard(blueprint, ~given))
        order += np.flatnonzero(~given).tolist()
    z = pt.concatenate(pieces)[np.argsort(order)]
    return _add_beta(blueprint, whitening.with_unit_rows(given), z)


def _find_term(key: Any, features: np.ndarray, terms: np.ndarray, blueprint: Blueprint) -> Any:
    """Flag the coefficients that a key names: a coefficient, a term, or the column of C(column)."""
    for names in (features, terms, np.char.replace(terms, " ", "")):
        for spelling in (key, f"C({key})", str(key).replace(" ", "")):
            if (rows := names == spelling).any():
                return rows
    choices = [*dict.fromkeys(terms.tolist()), *scale_names(blueprint)]
    raise ValueError(f"prior= names {key!r}, which is not a term. Use {examples(choices, 20)}.")


def _add_horseshoe(design: Design, whitening: Whitening) -> TensorVariable:
    """Add the regularised horseshoe of Piironen and Vehtari (2017), on standardised slopes."""
    blueprint, model = design.blueprint, pm.modelcontext(None)
    first, slopes = int(blueprint.intercept), len(blueprint.encoding.features)
    if not slopes:
        raise ValueError("prior='horseshoe' shrinks slopes, and the model has none.")
    z = _add_standard(blueprint, np.ones(len(blueprint.features), dtype=bool))
    model.add_coord("slope", blueprint.encoding.features)
    # Their equation 3.12, for one row's sd of 2 in log odds, in units of the default prior's sd.
    relevant = max(_RELEVANT_SHARE * slopes, 1)
    guess = relevant / max(slopes - relevant, 1) * (2 / 2.5) / np.sqrt(design.moments.weight)
    overall = guess * pm.HalfCauchy("horseshoe_global", 1.0)
    local = overall * pm.HalfCauchy("horseshoe_local", 1.0, dims="slope", shape=slopes)
    slab = pm.InverseGamma("horseshoe_slab", _SLAB_FREEDOM / 2, _SLAB_FREEDOM / 2)
    scale = pt.concatenate([np.ones(first), local / pt.sqrt(1 + pt.sqr(local) / slab)])
    return _add_beta(blueprint, whitening, z * (scale[:, None] if z.ndim == 2 else scale))


def _add_cutpoints(blueprint: Blueprint, shift: Any, flat: bool) -> TensorVariable:
    """Add cutpoints that have the intercept's prior about the linear predictor's mean, `shift`."""
    model, count = pm.modelcontext(None), len(blueprint.classes) - 1
    options = {"dims": ("cutpoint",), "default_transform": ordered}
    if flat:
        _, rv = SortedFlatRV()(size=(count,), rng=normalize_rng_param(None), return_next_rng=True)
        return model.register_rv(rv, "cutpoints", **options)
    rv = SortedNormalRV.make(np.float64(blueprint.link.curve.prior_scale), options=(count,))
    centred = model.register_rv(rv, "centred_cutpoints", **options)
    return pm.Deterministic("cutpoints", centred + shift, dims="cutpoint")
