"""An earlier posterior as the prior, so that a new batch of rows needs none of the old ones.

The prior is the normal with the draws' mean and covariance, in a space where the parameters are
free: sds are logs, and cutpoints are the first and the logs of the gaps. The levels of the largest
factor are independent given all else, so each needs only its regression on the rest.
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


def add_from_earlier(blueprint: Blueprint, result: xr.DataTree | xr.Dataset) -> Parameters:
    """Add all of a model's parameters, with an earlier fit's posterior as their prior."""
    is_tree = isinstance(result, xr.DataTree)
    posterior = result.children.get("posterior", result).to_dataset() if is_tree else result
    draws = _free_draws(posterior, blueprint)
    sizes = {g.dim: draws[f"{g.dim}_effect"].size for g in blueprint.groups}
    largest = f"{max(sizes, key=sizes.__getitem__)}_effect" if sizes else None
    values = _add_normal({k: v for k, v in draws.items() if k != largest}, largest, draws)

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


def _add_normal(
    joint: dict[str, np.ndarray], largest: str | None, draws: dict[str, np.ndarray]
) -> dict[str, TensorVariable]:
    """Return the parameters as functions of standard normals."""
    count = draws["beta"].shape[-1]
    flat = np.vstack([values.reshape(-1, count) for values in joint.values()])
    if count < _DRAWS_PER_PARAMETER * len(flat):
        raise ValueError(
            f"prior= has {count:,} draws, too few for the covariance of {len(flat):,} parameters. "
            f"Fit the earlier rows with {_DRAWS_PER_PARAMETER * len(flat):,} or more in all."
        )
    _warn_if_skewed(draws["beta"].reshape(-1, count))
    mean = flat.mean(axis=1)
    white, upper = np.linalg.qr((flat.T - mean) / np.sqrt(count))
    z = pm.Normal("earlier_standard", shape=len(flat))
    values, start = {}, 0
    for name, sample in joint.items():
        rows = slice(start, start := start + sample.size // count)
        values[name] = (mean[rows] + pt.dot(upper.T[rows], z)).reshape(sample.shape[:-1])
    if largest is not None:
        shape = draws[largest].shape[:-1]
        effects = draws[largest].reshape(shape[0], -1, count)
        centre = effects.mean(axis=-1)
        deviations = (effects - centre[..., None]) / np.sqrt(count)
        slopes = deviations @ white
        roots = np.linalg.cholesky(deviations @ deviations.mT - slopes @ slopes.mT)
        own = pm.Normal(f"earlier_{largest}_standard", shape=centre.shape)
        shared = pt.dot(slopes.reshape(-1, len(flat)), z).reshape(centre.shape)
        apart = pt.add(*(roots[..., k] * own[:, k, None] for k in range(centre.shape[1])))
        values[largest] = (centre + shared + apart).reshape(shape)
    return values


def _warn_if_skewed(beta: np.ndarray) -> None:
    z = (beta - beta.mean(axis=1, keepdims=True)) / beta.std(axis=1, keepdims=True)
    if (skewness := np.abs((z**3).mean(axis=1)).max(initial=0)) > _MAX_SKEWNESS:
        warn(
            f"The earlier posterior of beta is far from normal (skewness {skewness:.1f}), and "
            "prior= keeps only its mean and covariance. Fit the batches together if you can.",
            LaplaceWarning,
        )


def _add_effects(blueprint: Blueprint, grouping: Grouping, values: dict[str, Any]) -> list[Any]:
    """Join the earlier levels' effects to those of new levels, drawn from their distribution."""
    name, slopes = grouping.dim, blueprint.slopes_of(grouping)
    free, known = values[f"{name}_sd"], values[f"{name}_effect"]
    levels, *_, terms = known.type.shape
    root: Entries = {(i, i): pt.exp(free[i]) for i in range(terms)}
    for number, (k, i) in enumerate(_pairs(blueprint, grouping)):
        root[i, k] = free[terms + number] * root[k, k]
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
