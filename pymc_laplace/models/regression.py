"""Logistic, probit, softmax and ordinal regression as plain PyMC models."""

from collections.abc import Hashable, Mapping
from typing import Any, Literal

import pymc as pm
import xarray as xr
from pytensor.tensor import TensorVariable

from pymc_laplace.models.links import link_named
from pymc_laplace.models.predictor import build_regression
from pymc_laplace.models.recipe import make_recipe

type Prior = TensorVariable | Mapping[str, TensorVariable] | Literal["horseshoe"] | xr.DataTree


def logistic_model(
    X: Any,
    y: Any,
    *,
    intercept: bool = True,
    prior_precision: float | None = None,
    prior: Prior | None = None,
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
        It may have group terms such as ``(1 + x | g)``, smooths ``s(x)``, ``offset(o)``, and
        ``cbind(successes, failures)`` as its response.
    y : array, str or data frame
        Labels of two classes, or counts of successes if `trials` is given. Here and in the other
        row arguments, a string names a column of the frame, which is then not a predictor.
    intercept : bool, default True
        Whether to add an intercept. It replaces any column of ones.
    prior_precision : float, optional
        λ in the prior N(0, I/λ) on all of `beta`; 0 is flat. The default prior is weakly
        informative, and predictions under it do not depend on the columns' units or origins,
        nor on the order of a factor's levels.
    prior : PyMC distribution, dict, "horseshoe" or DataTree, optional
        A distribution made with `.dist()` is broadcast to the shape of `beta`. A dict gives one
        for some terms, or for an sd such as "clinic_sd", and leaves the rest their default.
        "horseshoe" suits many columns of which few matter. An earlier result of the same model
        makes its posterior the prior, so that these rows are added to its own.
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
    recipe = make_recipe(X, y, link_named("logit"), intercept, baseline, **rows)
    return build_regression(recipe, prior_precision, prior)


def probit_model(
    X: Any,
    y: Any,
    *,
    latent: bool = False,
    intercept: bool = True,
    prior_precision: float | None = None,
    prior: Prior | None = None,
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
    rows = {"groups": groups, "trials": trials, "weights": weights, "offset": offset}
    recipe = make_recipe(X, y, link_named("probit"), intercept, baseline, **rows)
    return build_regression(recipe, prior_precision, prior, latent)


def softmax_model(
    X: Any,
    y: Any,
    *,
    intercept: bool = True,
    prior_precision: float | None = None,
    prior: Prior | None = None,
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
    rows = {"groups": groups, "weights": weights}
    recipe = make_recipe(X, y, link_named("softmax"), intercept, baseline, **rows)
    return build_regression(recipe, prior_precision, prior)


def ordinal_model(
    X: Any,
    y: Any,
    *,
    link: Literal["logit", "probit"] = "logit",
    latent: bool = False,
    prior_precision: float | None = None,
    prior: Prior | None = None,
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
) -> pm.Model:
    """Build a regression for ordered classes: P(y ≤ k) = F(cutpoint_k − x'β).

    Parameters
    ----------
    X, y, prior, groups, weights, offset
        As in `logistic_model`. The labels are whole numbers, or an ordered categorical.
    link : {"logit", "probit"}, default "logit"
        F is the logistic function, which gives proportional odds, or the normal one.
    latent : bool, default False
        With "probit", whether to include z ~ N(x'β, 1), which lies between the cutpoints of its
        row's class, as a variable. The posterior of the others is the same either way.
    prior_precision : float, optional
        λ in the prior N(0, I/λ) on `beta`. With 0, the cutpoints' prior is flat too.

    Returns
    -------
    pymc.Model
        With `beta` (no intercept; a positive coefficient favours the higher classes), `cutpoints`
        (dim "cutpoint") and the observed "y".
    """
    if link not in ("logit", "probit"):
        raise ValueError(f"link is {link!r}; use 'logit' or 'probit'.")
    if latent and link != "probit":
        raise ValueError("latent=True is the latent normal of link='probit'. Use that link.")
    rows = {"groups": groups, "weights": weights, "offset": offset}
    recipe = make_recipe(X, y, link_named(f"ordinal {link}"), True, None, **rows)
    return build_regression(recipe, prior_precision, prior, latent)
