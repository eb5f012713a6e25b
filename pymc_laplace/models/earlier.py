"""An earlier posterior as the prior, so that a new batch of rows needs none of the old ones.

The prior has the draws' mean, covariance and any clear skewness, in a space where the parameters
are free: sds are logs, and cutpoints are the first and the logs of the gaps. The levels of the
largest factor are independent given all else, and are described one by one.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.tensor import TensorVariable

from pymc_laplace.data.columns import warn
from pymc_laplace.errors import LaplaceWarning
from pymc_laplace.models import draws as read
from pymc_laplace.models.blueprint import Blueprint, Grouping, smooth_stem
from pymc_laplace.models.earlier_levels import add_levels
from pymc_laplace.models.effects import (
    Entries,
    add_spreads,
    apply_root,
    class_share,
    correlated_pairs,
    effect_dims,
)
from pymc_laplace.models.priors import beta_sizes

# With fewer, the error in a sample covariance is a tenth of an sd or more.
_DRAWS_PER_PARAMETER = 25
# A skewness of 0.9 puts a normal's 5% and 95% points a quarter of an sd out.
_MAX_SKEWNESS = 0.9
# Third moments grow in number with the cube of the parameters.
_MOST_BENT = 40


@dataclass(frozen=True)
class Parameters:
    """What a linear predictor is made from, whatever their prior."""

    beta: TensorVariable | None
    cutpoints: TensorVariable | None
    weights: list[TensorVariable]  # of each smooth
    effects: list[list[TensorVariable]]  # of each factor, on each column that varies by it


def check_earlier(blueprint: Blueprint) -> None:
    """Refuse to continue a result with no blueprint, if its labels cannot stand in for one."""
    encoding = blueprint.encoding
    if blueprint.groups or encoding.smooths or any(e.state for e in encoding.expressions):
        raise ValueError(
            "prior= is a result that does not hold its model's groups, smooths and learnt terms. "
            "Fit the earlier rows with laplace_fit, and pass the whole result."
        )


def add_from_earlier(blueprint: Blueprint, result: Any) -> Parameters:
    """Add all of a model's parameters, with an earlier fit's posterior as their prior."""
    is_tree = isinstance(result, xr.DataTree)
    posterior = result.children.get("posterior", result).to_dataset() if is_tree else result
    draws = _free_draws(posterior, blueprint)
    largest = max(blueprint.groups, key=lambda g: draws[f"{g.dim}_effect"].size, default=None)
    apart = None if largest is None else draws.pop(f"{largest.dim}_effect")
    values, white, z = _add_joint(draws)
    if largest is not None and apart is not None:
        sds = read.read_root(posterior, blueprint, largest) * class_share(blueprint)
        root = _root(blueprint, largest, values[f"{largest.dim}_sd"])
        root = {at: entry * class_share(blueprint) for at, entry in root.items()}
        values[f"{largest.dim}_effect"] = add_levels(largest.dim, apart, sds, white, root, z)

    beta = cutpoints = None
    if blueprint.features:
        beta = pm.Deterministic("beta", values["beta"], dims=tuple(beta_sizes(blueprint)))
    if (free := values.get("cutpoints")) is not None:
        steps = pt.concatenate([free[:1], pt.exp(free[1:])])
        cutpoints = pm.Deterministic("cutpoints", pt.cumsum(steps), dims="cutpoint")
    weights = []
    for name in map(smooth_stem, blueprint.encoding.smooths):
        pm.Deterministic(f"{name}_sd", pt.exp(values[f"{name}_sd"]))
        dims = effect_dims(blueprint, name)
        weights.append(pm.Deterministic(f"{name}_weight", values[f"{name}_weight"], dims=dims))
    effects = [_add_effects(blueprint, grouping, values) for grouping in blueprint.groups]
    return Parameters(beta, cutpoints, weights, effects)


def _free_draws(posterior: xr.Dataset, blueprint: Blueprint) -> dict[str, np.ndarray]:
    """Return each parameter's draws in the free space, with the samples last."""
    draws = {"beta": read.read_beta(posterior, blueprint)}
    if blueprint.link.is_ordinal:
        cutpoints = read.read_cutpoints(posterior, blueprint)
        draws["cutpoints"] = np.vstack([cutpoints[:1], np.log(np.diff(cutpoints, axis=0))])
    for smooth in blueprint.encoding.smooths:
        name = smooth_stem(smooth)
        draws[f"{name}_weight"] = read.read_weights(posterior, blueprint, smooth)
        draws[f"{name}_sd"] = np.log(read.read_draws(posterior, f"{name}_sd", {}))
    for grouping in blueprint.groups:
        name, root = grouping.dim, read.read_root(posterior, blueprint, grouping)
        # The earlier levels come first.
        known = replace(grouping, levels=grouping.levels[: posterior.sizes.get(name, 0)])
        draws[f"{name}_effect"] = read.read_effects(posterior, blueprint, known)
        below = [root[:, i, k] / root[:, k, k] for k, i in _pairs(blueprint, grouping)]
        draws[f"{name}_sd"] = np.vstack([np.log(root.diagonal(0, 1, 2).T), *below])
    return draws


def _pairs(blueprint: Blueprint, grouping: Grouping) -> list[tuple[int, int]]:
    return correlated_pairs(slopes) if (slopes := blueprint.slopes_of(grouping)) else []


def _add_joint(draws: dict[str, np.ndarray]) -> tuple[dict[str, Any], np.ndarray, TensorVariable]:
    """Return the parameters, their whitened draws, and the variable that stands for those."""
    count = draws["beta"].shape[-1]
    flat = np.vstack([values.reshape(-1, count) for values in draws.values()])
    if count < _DRAWS_PER_PARAMETER * len(flat):
        raise ValueError(
            f"prior= has {count:,} draws, too few for the covariance of {len(flat):,} parameters. "
            f"Fit the earlier rows with {_DRAWS_PER_PARAMETER * len(flat):,} or more in all."
        )
    _warn_if_skewed(draws["beta"].reshape(-1, count))
    mean = flat.mean(axis=1)
    white, upper = np.linalg.qr((flat.T - mean) / np.sqrt(count))
    z = pm.Normal("earlier_standard", shape=len(flat))
    z = _with_skewness(z, white * np.sqrt(count))
    values, start = {}, 0
    for name, sample in draws.items():
        rows = slice(start, start := start + sample.size // count)
        values[name] = (mean[rows] + pt.dot(upper.T[rows], z)).reshape(sample.shape[:-1])
    return values, white * np.sqrt(count), z


def _with_skewness(z: TensorVariable, white: np.ndarray) -> TensorVariable:
    """Bend standard normals to have the third moments of whitened draws, if those stand out.

    This is the first term of a Cornish-Fisher expansion, in several variables.
    """
    count, size = white.shape
    if size > _MOST_BENT:
        return z
    squares = (white[:, :, None] * white[:, None] - np.eye(size)).reshape(count, -1)
    third = white.T @ squares / count
    # The sum of squares that normal draws would show.
    noise = size * (size + 1) * (size + 2) / count
    if (signal := np.sum(third**2)) < 2 * noise:
        return z
    bend = third * (1 - noise / signal) / 6
    covariance = np.eye(size) + 2 * bend @ bend.T
    bent = z + pt.dot(bend, (z[:, None] * z - np.eye(size)).ravel())
    return pt.dot(np.linalg.inv(np.linalg.cholesky(covariance)), bent)


def _warn_if_skewed(beta: np.ndarray) -> None:
    z = (beta - beta.mean(axis=1, keepdims=True)) / beta.std(axis=1, keepdims=True)
    if (skewness := np.abs((z**3).mean(axis=1)).max(initial=0)) > _MAX_SKEWNESS:
        warn(
            f"The earlier posterior of beta is far from normal (skewness {skewness:.1f}), and "
            "prior= keeps only its mean and covariance. Fit the batches together if you can.",
            LaplaceWarning,
        )


def _root(blueprint: Blueprint, grouping: Grouping, free: TensorVariable) -> Entries:
    """Return the Cholesky factor of the effects' covariance from its free form."""
    pairs = _pairs(blueprint, grouping)
    terms = free.type.shape[0] - len(pairs)
    root: Entries = {(i, i): pt.exp(free[i]) for i in range(terms)}
    return root | {(i, k): free[terms + n] * root[k, k] for n, (k, i) in enumerate(pairs)}


def _add_effects(blueprint: Blueprint, grouping: Grouping, values: dict[str, Any]) -> list[Any]:
    """Join the earlier levels' effects to those of new levels, drawn from their distribution."""
    name, slopes = grouping.dim, blueprint.slopes_of(grouping)
    root, known = _root(blueprint, grouping, values[f"{name}_sd"]), values[f"{name}_effect"]
    levels, *_, terms = known.type.shape
    effects = [known[..., i] for i in range(terms)]
    if new := len(grouping.levels) - levels:
        standard = pm.Normal(f"{name}_standard", shape=(new, *known.type.shape[1:]))
        added = apply_root(root, standard, class_share(blueprint))
        effects = [pt.concatenate(pair) for pair in zip(effects, added, strict=True)]
    dims = effect_dims(blueprint, name)
    if slopes is None:
        pm.Deterministic(f"{name}_sd", root[0, 0])
        pm.Deterministic(f"{name}_effect", effects[0], dims=dims)
    else:
        add_spreads(name, root, slopes)
        pm.Deterministic(f"{name}_effect", pt.stack(effects, axis=-1), dims=(*dims, f"{name}_term"))
    return effects
