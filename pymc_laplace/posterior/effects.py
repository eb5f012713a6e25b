"""Quantities derived from the draws: any function of them, odds ratios and marginal effects."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_laplace.models.scores import read_scores
from pymc_laplace.models.stored import blueprint_of
from pymc_laplace.posterior.average_effects import average_effects
from pymc_laplace.posterior.changes import Change, Columns, find_changes, read_rows
from pymc_laplace.posterior.marginals import SAMPLE_DIMS, interval_ends, posterior_of


def add_derived(idata: xr.DataTree, /, **functions: Callable[[xr.Dataset], Any]) -> xr.DataTree:
    """Return a copy of a result whose posterior also holds functions of the draws.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `laplace_fit` or `pymc.sample`. It is not changed, and its arrays are shared.
    **functions : callable
        By the new variable's name. Each takes the posterior, an `xarray.Dataset` that has the
        earlier functions' variables too, and returns a value for every draw: a DataArray, or an
        array whose first axes are chain and draw.

    Returns
    -------
    xarray.DataTree

    Examples
    --------
    The Gini coefficient of log-normal incomes::

        add_derived(idata, gini=lambda p: 2 * scipy.special.ndtr(p["sigma"] / 2**0.5) - 1)
    """
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise TypeError("idata has no posterior group. Pass a result of laplace_fit or pm.sample.")
    posterior = posterior_of(idata).transpose(*SAMPLE_DIMS, ...)
    shape = tuple(posterior.sizes[dim] for dim in SAMPLE_DIMS)
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function of the posterior: {name}=lambda p: ...")
        if name in posterior.coords or name in posterior.dims:
            raise ValueError(f"{name!r} is a coordinate of the posterior. Choose another name.")
        values = function(posterior)
        if not isinstance(values, xr.DataArray) and np.shape(values)[:2] == shape:
            others = [f"{name}_dim_{axis}" for axis in range(np.ndim(values) - 2)]
            values = xr.DataArray(values, dims=[*SAMPLE_DIMS, *others])
        if (
            not isinstance(values, xr.DataArray)
            or tuple(map(values.sizes.get, SAMPLE_DIMS)) != shape
        ):
            raise ValueError(
                f"{name} must have a value for each of the {shape} chains and draws, but has shape "
                f"{np.shape(values)}. Reduce only over other dimensions, as in .sum('feature')."
            )
        # A label left by .sel(feature="age") would collide with the posterior's dimension.
        posterior[name] = values.reset_coords(drop=True).transpose(*SAMPLE_DIMS, ...)
    result = idata.copy()
    result["posterior"] = posterior
    return result


def odds_ratios(
    idata: xr.DataTree,
    X: Any = None,
    *,
    model: pm.Model | None = None,
    columns: Columns = None,
    groups: Any = None,
    offset: Any = None,
    ci_prob: float = 0.9,
) -> pd.DataFrame:
    """Return the factor by which each column multiplies a class's odds against the baseline.

    For a column that enters on its own this is exp(β). With interactions, splines or other terms,
    the ratio differs by row, and the result is its geometric mean over the rows. Group effects are
    held at zero. For an ordinal model these are the odds of any higher class against the lower.

    Parameters
    ----------
    idata, X, model, columns, groups, offset, ci_prob
        As in `marginal_effects`, for a model with the logit or softmax link.

    Returns
    -------
    pandas.DataFrame
        The posterior ``median`` and the interval's ``lower`` and ``upper`` ends, indexed by
        ``column``, ``change`` and ``class``. The mean of a ratio would be led by its tail.
    """
    blueprint, ends = blueprint_of(idata, model), interval_ends(ci_prob)
    if not blueprint.link.has_odds:
        raise ValueError(
            f"The {blueprint.link.name} model has no coefficients in log odds, so no odds ratios. "
            "Use marginal_effects, or fit logistic_model or softmax_model."
        )
    # Neither the groups nor the offset changes a ratio, so new rows need not have them.
    offset = 0.0 if X is not None and offset is None and blueprint.has_offset else offset
    table, shares = read_rows(blueprint, X, groups, offset, group_effects=False)
    blueprint = blueprint.without_groups()
    scores = read_scores(posterior_of(idata), blueprint, np.random.default_rng(0))
    changes = find_changes(blueprint, table, columns)
    if blueprint.encoding.is_additive:
        # No term joins two columns, so every row has the same ratios.
        table, shares = table.take(slice(1)), np.ones(1)
    moves = []
    for change in changes:
        before, after, size = change.encode(table.X, blueprint.encoding)
        moves.append((after - before).T @ (shares / size))
    classes, slopes = blueprint.outcomes[1:], scores.slopes
    if blueprint.link.is_ordinal:
        classes, slopes = pd.Index(["higher"]), slopes[:, : scores.constant.shape[1]]
    log_ratios = (np.array(moves) @ slopes).reshape(len(changes) * len(classes), -1)
    with np.errstate(over="ignore"):
        summary = np.exp(np.quantile(log_ratios, [0.5, *ends], axis=1)).T
    return pd.DataFrame(summary, _index(changes, classes), ["median", "lower", "upper"])


def marginal_effects(
    idata: xr.DataTree,
    X: Any = None,
    *,
    model: pm.Model | None = None,
    columns: Columns = None,
    groups: Any = None,
    offset: Any = None,
    group_effects: bool = True,
    ci_prob: float = 0.9,
    max_rows: int | None = 5000,
) -> pd.DataFrame:
    """Return each column's effect on the class probabilities, averaged over the rows.

    A numeric column's effect is the derivative, through every term that uses the column. A
    categorical or 0/1 column's is the difference between each level and the first.

    Parameters
    ----------
    idata : xarray.DataTree
        A fit of the model, by `laplace_fit` or `pymc.sample`.
    X : array, sparse matrix or data frame, optional
        The rows to average over. By default the training rows, each counted by its weight and
        trials, in its own group.
    model : pymc.Model, optional
        As in `predict_proba`. It is needed for the training rows.
    columns : list of str or dict, optional
        The data's columns to report, by default all. A dict may give two values to compare, as in
        ``{"age": (30, 40)}``.
    groups, offset : optional
        Of the rows of `X`, as in `predict_proba`.
    group_effects : bool, default True
        False sets every group effect to zero.
    ci_prob : float, default 0.9
        The mass of the equal-tailed credible interval.
    max_rows : int or None, default 5000
        With more rows, not every row is scored under every draw, and each draw's effect is within
        a few percent of the posterior sd. None, or a model with groups, scores them all.

    Returns
    -------
    pandas.DataFrame
        The posterior ``mean`` and ``sd`` and the interval's ``lower`` and ``upper`` ends, indexed
        by ``column``, ``change`` and ``class``. Of two classes, the baseline is left out.
    """
    blueprint, ends = blueprint_of(idata, model), interval_ends(ci_prob)
    if max_rows is not None and not (isinstance(max_rows, int | np.integer) and max_rows > 0):
        raise ValueError(f"max_rows is {max_rows!r}; use a positive whole number, or None.")
    table, shares = read_rows(blueprint, X, groups, offset, group_effects)
    blueprint = blueprint if group_effects else blueprint.without_groups()
    changes = find_changes(blueprint, table, columns)
    effects = average_effects(posterior_of(idata), blueprint, table, shares, changes, max_rows)
    classes = blueprint.classes if len(blueprint.classes) > 2 else blueprint.outcomes[1:]
    draws = effects[:, blueprint.outcomes.get_indexer(classes)].reshape(-1, effects.shape[-1])
    summary = np.column_stack([draws.mean(axis=1), draws.std(axis=1), *np.quantile(draws, ends, 1)])
    return pd.DataFrame(summary, _index(changes, classes), ["mean", "sd", "lower", "upper"])


def _index(changes: list[Change], classes: pd.Index) -> pd.MultiIndex:
    rows = [(change.column, change.label, label) for change in changes for label in classes]
    return pd.MultiIndex.from_tuples(rows, names=["column", "change", "class"])
