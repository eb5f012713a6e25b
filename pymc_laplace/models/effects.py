"""Parameters whose scale is inferred: a factor's effects, and a smooth's weights."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_laplace.data.encoding import Slopes
from pymc_laplace.data.smooth import Smooth
from pymc_laplace.models.blueprint import Blueprint, Grouping, smooth_stem
from pymc_laplace.models.design import Design
from pymc_laplace.models.priors import add_given

#: A matrix's entries that are not zero, by row and column.
type Entries = dict[tuple[int, int], Any]

# Of the LKJ prior. At 2, correlations of ±1 are unlikely, but little else is.
_CONCENTRATION = 2


def effect_dims(blueprint: Blueprint, dim: str) -> tuple[str, ...]:
    """Return the dims of effects. In softmax each class has its own, so that none is special."""
    return (dim, "outcome") if blueprint.link.by_class else (dim,)


def class_share(blueprint: Blueprint) -> float:
    """Return the sd of one effect for each unit of sd in a difference between two classes."""
    return 0.5**0.5 if blueprint.link.by_class else 1.0


def add_weights(design: Design, smooth: Smooth, priors: Mapping) -> TensorVariable:
    """Add the weights of a smooth's basis, and their sd: the curve's distance from a line."""
    blueprint, name = design.blueprint, smooth_stem(smooth)
    sd = _add_sd(f"{name}_sd", blueprint.link.curve.prior_scale, priors, {})
    dims = effect_dims(blueprint, name)
    standard = pm.Normal(f"{name}_standard", dims=dims)
    return pm.Deterministic(f"{name}_weight", standard * (sd * class_share(blueprint)), dims=dims)


def add_effects(design: Design, grouping: Grouping, priors: Mapping) -> list[TensorVariable]:
    """Add a factor's effects, and return those on each of the columns that vary by it."""
    blueprint, name = design.blueprint, grouping.dim
    scale, dims = blueprint.link.curve.prior_scale, effect_dims(blueprint, name)
    if (slopes := blueprint.slopes_of(grouping)) is None:
        sd = _add_sd(f"{name}_sd", scale, priors, {})
        sd = sd * class_share(blueprint) if blueprint.link.by_class else sd
        return [pm.Normal(f"{name}_effect", 0.0, sd, dims=dims)]

    span = blueprint.encoding.span(slopes)
    mean, spread = design.moments.mean[span], design.moments.spread[span]
    # Only effects that are correlated with the intercept make the same model at any origin.
    centred = list(slopes.blocks[0][1:]) if slopes.intercept else []
    size = np.hypot(mean, spread)
    size[centred] = spread[centred]
    sizes = {f"{name}_term": len(mean)}
    if centred and f"{name}_sd" in priors:
        centred = []
    label = f"{name}_centred_sd" if centred else f"{name}_sd"
    sd = _add_sd(label, scale / np.where(size > 0, size, 0.5), priors, sizes)
    root = {(i, k): sd[i] * entry for (i, k), entry in _add_correlation_root(name, slopes).items()}
    for (i, k), entry in list(root.items()):
        if i in centred:
            root[0, k] = root.get((0, k), 0) - mean[i] * entry
    add_spreads(name, root, slopes)
    standard = pm.Normal(f"{name}_standard", dims=(*dims, *sizes))
    effects = apply_root(root, standard, class_share(blueprint))
    pm.Deterministic(f"{name}_effect", pt.stack(effects, axis=-1), dims=(*dims, *sizes))
    return effects


def apply_root(root: Entries, standard: TensorVariable, share: float) -> list[TensorVariable]:
    """Multiply the last axis by a matrix, entry by entry, so that levels stay visibly apart."""
    return [
        pt.add(*(standard[..., k] * (entry * share) for (i, k), entry in root.items() if i == row))
        for row in sorted({i for i, _ in root})
    ]


def add_spreads(name: str, root: Entries, slopes: Slopes) -> None:
    """Add the sds and correlations of effects with this root, as lme4 reports them."""
    model, terms = pm.modelcontext(None), range(len(slopes.names))

    def covariance(i: int, j: int) -> Any:
        return sum((root[i, k] * root[j, k] for k in terms if {(i, k), (j, k)} <= root.keys()), 0.0)

    sd = [pt.sqrt(covariance(i, i)) for i in terms]
    if f"{name}_sd" not in model.named_vars:
        pm.Deterministic(f"{name}_sd", pt.stack(sd), dims=f"{name}_term")
    if pairs := correlated_pairs(slopes):
        correlations = [covariance(i, j) / (sd[i] * sd[j]) for i, j in pairs]
        pm.Deterministic(f"{name}_corr", pt.stack(correlations), dims=f"{name}_pair")


def correlated_pairs(slopes: Slopes) -> list[tuple[int, int]]:
    """Return the pairs of columns whose effects are correlated."""
    return [pair for block in slopes.blocks for pair in combinations(block, 2)]


def pair_labels(slopes: Slopes) -> list[str]:
    """Label the correlations, as in "Intercept, age"."""
    return [f"{slopes.names[i]}, {slopes.names[j]}" for i, j in correlated_pairs(slopes)]


def _add_sd(name: str, scale: Any, priors: Mapping, sizes: dict[str, int]) -> TensorVariable:
    if name not in priors:
        return pm.HalfNormal(name, scale, dims=tuple(sizes) or None)
    sd = add_given(name, priors[name], sizes)
    if pm.modelcontext(None).rvs_to_transforms[sd] is None:
        raise ValueError(f"prior= for {name!r} must be positive, such as pm.Exponential.dist(1).")
    return sd


def _add_correlation_root(name: str, slopes: Slopes) -> Entries:
    """Return the Cholesky factor of LKJ correlation matrices, one for each block.

    Their partial correlations have independent beta distributions (Lewandowski, Kurowicka and
    Joe, 2009).
    """
    pairs = correlated_pairs(slopes)
    last = {i: block[-1] for block in slopes.blocks for i in block}
    root: Entries = {(i, i): 1.0 for i in last}
    if pairs:
        shape = np.array([_CONCENTRATION + (last[k] - k - 1) / 2 for k, _ in pairs])
        shares = pm.Beta(f"{name}_partial", shape, shape, dims=f"{name}_pair")
    # Each entry takes a share of what earlier ones have left of its row's unit length.
    for number, (k, i) in enumerate(pairs):
        root[i, k] = root[i, i] * (2 * shares[number] - 1)
        root[i, i] = root[i, i] * 2 * pt.sqrt(shares[number] * (1 - shares[number]))
    return root
