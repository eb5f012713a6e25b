"""Logistic, probit and softmax regression as plain PyMC models."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_laplace.data.columns import as_coordinate
from pymc_laplace.models.blueprint import Blueprint, Grouping
from pymc_laplace.models.design import Recipe, make_recipe
from pymc_laplace.models.graph_data import add_data
from pymc_laplace.models.lazy_design import make_design
from pymc_laplace.models.likelihoods import add_latent, add_likelihood
from pymc_laplace.models.priors import PRIOR_SCALE, add_coefficients


def logistic_model(
    X: Any,
    y: Any,
    *,
    intercept: bool = True,
    prior_precision: float | None = None,
    prior: TensorVariable | None = None,
    baseline: Hashable | None = None,
    groups: Any = None,
    trials: Any = None,
    weights: Any = None,
    offset: Any = None,
) -> pm.Model:
    """Build a logistic regression: P(y = 1) = 1 / (1 + exp(-x'β)).

    Parameters
    ----------
    X : array, sparse matrix, data frame or str
        Predictors, one row per observation, from NumPy, SciPy, pandas, Polars or Dask. Text and
        categorical columns become dummies. A string is a formula, and `y` is then its data frame.
    y : array, str or data frame
        Labels of two classes, or counts of successes if `trials` is given. Here and in the other
        row arguments, a string names a column of the frame, which is then not a predictor.
    intercept : bool, default True
        Whether to add an intercept. It replaces any column of ones.
    prior_precision : float, optional
        λ in the prior N(0, I/λ) on all of `beta`; 0 is flat. The default prior is weakly
        informative, and predictions under it do not depend on the columns' units or origins.
    prior : PyMC distribution, optional
        A prior made with `.dist()`, which is broadcast to the shape of `beta`.
    baseline : label, optional
        The class coded 0. By default the first: in a categorical's order, otherwise sorted.
    groups : str, list of str, array or dict of arrays, optional
        One or more factors, each adding a normal intercept per level with an unknown sd.
    trials : int, array or str, optional
        The number of trials in each row.
    weights : array or str, optional
        Multiplies each row's log-likelihood: a weight of 2 counts the row twice.
    offset : float, array or str, optional
        Added to the linear predictor.

    Returns
    -------
    pymc.Model
        With `beta` (dim "feature", intercept first, in the user's units) and the observed "y".
    """
    rows = {"groups": groups, "trials": trials, "weights": weights, "offset": offset}
    return _build(make_recipe(X, y, "logit", intercept, baseline, **rows), prior_precision, prior)


def probit_model(
    X: Any,
    y: Any,
    *,
    latent: bool = False,
    intercept: bool = True,
    prior_precision: float | None = None,
    prior: TensorVariable | None = None,
    baseline: Hashable | None = None,
    groups: Any = None,
    trials: Any = None,
    weights: Any = None,
    offset: Any = None,
) -> pm.Model:
    """Build a probit regression: P(y = 1) = Φ(x'β).

    Parameters
    ----------
    X, y, intercept, prior_precision, prior, baseline, groups, trials, weights, offset
        As in `logistic_model`.
    latent : bool, default False
        Whether to include z ~ N(x'β, 1), which is positive exactly when y = 1, as a variable.
        The posterior of `beta` is the same either way.

    Returns
    -------
    pymc.Model
        With `beta`, the observed "y" and, if `latent`, `z` (dim "observation").
    """
    if latent and (trials is not None or weights is not None):
        raise ValueError(
            "latent=True has one z per binary outcome, so it takes neither trials= nor weights=. "
            "Use latent=False, or repeat the rows."
        )
    rows = {"groups": groups, "trials": trials, "weights": weights, "offset": offset}
    recipe = make_recipe(X, y, "probit", intercept, baseline, **rows)
    return _build(recipe, prior_precision, prior, latent)


def softmax_model(
    X: Any,
    y: Any,
    *,
    intercept: bool = True,
    prior_precision: float | None = None,
    prior: TensorVariable | None = None,
    baseline: Hashable | None = None,
    groups: Any = None,
    weights: Any = None,
) -> pm.Model:
    """Build a softmax regression: P(y = c) ∝ exp(x'β_c), with β = 0 for the baseline class.

    Parameters
    ----------
    X, y, intercept, prior_precision, prior, baseline, groups, weights
        As in `logistic_model`, with two or more classes. Under the default prior, predictions do
        not depend on the baseline.

    Returns
    -------
    pymc.Model
        With `beta` (dims "feature" and "class", the classes other than the baseline) and the
        observed "y".
    """
    recipe = make_recipe(X, y, "softmax", intercept, baseline, groups=groups, weights=weights)
    return _build(recipe, prior_precision, prior)


def _build(
    recipe: Recipe, prior_precision: float | None, prior: Any, latent: bool = False
) -> pm.Model:
    if latent and recipe.request.is_lazy:
        raise ValueError("latent=True keeps a z for every row, in memory. Use latent=False.")
    design = make_design(recipe)
    blueprint = design.blueprint
    # model=None keeps it from joining a model in context.
    with pm.Model(coords=_coords(blueprint), model=None) as model:
        data = {
            name: add_data(
                "y_data" if name == "y" else name,
                values,
                ("observation", "column")[: values.ndim],
            )
            for name, values in design.arrays.items()
        }
        beta = add_coefficients(design, prior_precision, prior)
        eta = beta[0] + _dot(data["X"], beta[1:]) if blueprint.intercept else _dot(data["X"], beta)
        if blueprint.link == "softmax":
            eta = pt.concatenate([pt.zeros((eta.shape[0], 1)), eta], axis=1)
        for group in blueprint.groups:
            eta += _add_effect(group, blueprint)[data[f"{group.dim}_index"]]
        if blueprint.has_offset:
            eta += data["offset"]
        add_likelihood(blueprint.link, eta, data, recipe.request.is_lazy)
        if latent:
            add_latent(eta, data["y"])
    return blueprint.attach(model)


def _coords(blueprint: Blueprint) -> dict[str, Any]:
    outcomes = as_coordinate(blueprint.outcomes)
    coords = {
        "feature": blueprint.features,
        "column": blueprint.encoding.features,
        "outcome": outcomes,
    }
    if blueprint.link == "softmax":
        coords["class"] = outcomes[1:]
    return coords | {group.dim: as_coordinate(group.levels) for group in blueprint.groups}


def _dot(X: Any, slopes: TensorVariable) -> TensorVariable:
    if not hasattr(X.type, "format"):
        return pt.dot(X, slopes)
    from pytensor.sparse import structured_dot

    return (
        structured_dot(X, slopes) if slopes.ndim == 2 else structured_dot(X, slopes[:, None])[:, 0]
    )


def _add_effect(group: Grouping, blueprint: Blueprint) -> TensorVariable:
    sd = pm.HalfNormal(f"{group.dim}_sd", PRIOR_SCALE[blueprint.link])
    if blueprint.link != "softmax":
        return pm.Normal(f"{group.dim}_effect", 0.0, sd, dims=group.dim)
    # Every class has an effect, so that none is special; sd is that of a difference between two.
    return pm.Normal(f"{group.dim}_effect", 0.0, sd / np.sqrt(2), dims=(group.dim, "outcome"))
