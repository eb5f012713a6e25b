"""Read a builder's parameters out of a posterior, checking their labels."""

from typing import Any

import numpy as np
import xarray as xr

from pymc_laplace.data.columns import as_coordinate, examples
from pymc_laplace.data.smooth import Smooth
from pymc_laplace.models.blueprint import Blueprint, Grouping, smooth_stem
from pymc_laplace.models.effects import correlated_pairs, pair_labels


def read_draws(posterior: xr.Dataset, name: str, coords: dict[str, Any]) -> np.ndarray:
    """Return a variable with dimensions in the order of `coords`, then all its samples."""
    if name not in posterior:
        raise ValueError(
            f"The posterior has no variable {name!r}. Pass a fit of this model, and do not leave "
            "it out with var_names=."
        )
    variable = posterior[name]
    for dim, expected in coords.items():
        found = variable[dim].values.tolist() if dim in variable.dims else []
        # As text, since samplers and netCDF may change a label's type.
        if [str(label) for label in found] != [str(label) for label in expected]:
            raise ValueError(
                f"The fit is not of this model: its {name!r} has {dim} {examples(found) or 'none'},"
                f" where the model has {examples(expected)}."
            )
    if others := set(variable.dims) - {*coords, "chain", "draw"}:
        raise ValueError(f"The fit is not of this model: its {name!r} has dims {examples(others)}.")
    values = variable.variable.transpose(*coords, "chain", "draw").to_numpy()
    return np.ascontiguousarray(values, dtype=np.float64).reshape(*values.shape[:-2], -1)


def read_beta(posterior: xr.Dataset, blueprint: Blueprint) -> np.ndarray:
    """Return `beta` as (feature[, class], sample)."""
    if not blueprint.features:
        return np.empty((0, posterior.sizes["chain"] * posterior.sizes["draw"]))
    by_class = {"class": as_coordinate(blueprint.outcomes)[1:]} if blueprint.link.by_class else {}
    return read_draws(posterior, "beta", {"feature": blueprint.features, **by_class})


def read_cutpoints(posterior: xr.Dataset, blueprint: Blueprint) -> np.ndarray:
    """Return the cutpoints as (cutpoint, sample)."""
    return read_draws(posterior, "cutpoints", {"cutpoint": blueprint.cutpoints})


def read_weights(posterior: xr.Dataset, blueprint: Blueprint, smooth: Smooth) -> np.ndarray:
    """Return a smooth's weights as (basis function[, outcome], sample)."""
    name = smooth_stem(smooth)
    coords = {name: range(len(smooth.names)), **_outcomes(blueprint)}
    return read_draws(posterior, f"{name}_weight", coords)


def read_effects(posterior: xr.Dataset, blueprint: Blueprint, grouping: Grouping) -> np.ndarray:
    """Return a factor's effects as (level[, outcome], term, sample)."""
    name, slopes = grouping.dim, blueprint.slopes_of(grouping)
    coords = {name: as_coordinate(grouping.levels), **_outcomes(blueprint)}
    if slopes is None:
        return read_draws(posterior, f"{name}_effect", coords)[..., None, :]
    return read_draws(posterior, f"{name}_effect", coords | {f"{name}_term": slopes.names})


def read_root(posterior: xr.Dataset, blueprint: Blueprint, grouping: Grouping) -> np.ndarray:
    """Return the Cholesky factor of the effects' covariance, as (sample, term, term)."""
    name, slopes = grouping.dim, blueprint.slopes_of(grouping)
    if slopes is None:
        return read_draws(posterior, f"{name}_sd", {})[:, None, None]
    sd = read_draws(posterior, f"{name}_sd", {f"{name}_term": slopes.names}).T
    # A column far from zero leaves its slope correlated with the intercept to within rounding.
    correlation = np.tile(np.eye(sd.shape[1]) * (1 + 1e-13), (len(sd), 1, 1))
    if pairs := correlated_pairs(slopes):
        first, second = zip(*pairs, strict=True)
        values = read_draws(posterior, f"{name}_corr", {f"{name}_pair": pair_labels(slopes)}).T
        correlation[:, first, second] = correlation[:, second, first] = values
    return sd[..., None] * np.linalg.cholesky(correlation)


def _outcomes(blueprint: Blueprint) -> dict[str, Any]:
    return {"outcome": as_coordinate(blueprint.outcomes)} if blueprint.link.by_class else {}
