"""Class probabilities, averaged over the posterior."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_laplace.data.columns import as_coordinate, examples
from pymc_laplace.data.partitions import block_sizes, join, split
from pymc_laplace.data.table import Request, is_reference, make_request, require_columns
from pymc_laplace.models.blueprint import Blueprint
from pymc_laplace.models.scores import read_scores
from pymc_laplace.models.stored import blueprint_of
from pymc_laplace.posterior.marginals import interval_ends, posterior_of
from pymc_laplace.posterior.predictor import Predictor


def predict_proba(
    idata: xr.DataTree,
    X: Any = None,
    *,
    model: pm.Model | None = None,
    groups: Any = None,
    offset: Any = None,
    group_effects: bool = True,
    ci_prob: float | None = None,
    return_draws: bool = False,
    random_seed: int | np.random.Generator | None = None,
) -> xr.DataArray:
    """Return the probability of each class, averaged over the posterior.

    Parameters
    ----------
    idata : DataTree
        A fit of the model, by `laplace_fit` or `pm.sample`.
    X : array, sparse matrix or data frame, optional
        New rows. A frame is matched by column name and an array by position. A Dask collection
        gives a lazy result. By default, the rows that `model` was built with.
    model : pymc.Model, optional
        What a builder returned, by default the model in context. It is checked against the fit.
        A result of `laplace_fit` needs none to predict new rows.
    groups, offset : optional
        As in the builder. Needed only if the model has them and they were not named columns.
        An unseen group draws a new effect from the distribution of effects.
    group_effects : bool, default True
        False sets every group effect to zero, which predicts for a typical group of the
        population. The groups' columns are then not needed.
    ci_prob : float, optional
        Add the equal-tailed credible interval of this mass, as coordinates "lower" and "upper".
    return_draws : bool, default False
        Return the probabilities under every draw instead of their mean.
    random_seed : int or Generator, optional
        For the effects of unseen groups.

    Returns
    -------
    xarray.DataArray
        With dims ("observation", "class"), after "chain" and "draw" if `return_draws`. The
        observations keep a pandas frame's index.

    Notes
    -----
    Of thousands of rows, those whose score is nearly certain are predicted from its first
    moments, to within 0.001 of what every draw would give.
    """
    posterior, blueprint = posterior_of(idata), blueprint_of(idata, model)
    request = prediction_request(blueprint, X, groups, offset, group_effects)
    blueprint = blueprint if group_effects else blueprint.without_groups()
    return predict_rows(posterior, blueprint, request, ci_prob, return_draws, random_seed)


def predict_rows(
    posterior: xr.Dataset,
    blueprint: Blueprint,
    request: Request,
    ci_prob: float | None = None,
    return_draws: bool = False,
    random_seed: int | np.random.Generator | None = None,
) -> xr.DataArray:
    """Do the work of `predict_proba`, once its model and rows have been found."""
    ends = None if ci_prob is None else interval_ends(ci_prob)
    scores = read_scores(posterior, blueprint, np.random.default_rng(random_seed))
    predictor = Predictor(blueprint.without_data(), scores, ends, return_draws)
    coords: dict[str, Any] = {"class": as_coordinate(blueprint.classes)}
    if request.is_lazy:
        partitions = split(request, blueprint.encoding.columns)
        sizes = block_sizes(request.X, [partition.request.X for partition in partitions])
        blocks = [partition.submit(predictor) for partition in partitions]
        values = join(blocks, sizes, predictor.row_shape, np.float64)
    else:
        values = predictor(request, threads=True)
        if isinstance(request.X, pd.DataFrame):
            coords["observation"] = request.X.index.to_flat_index().to_numpy()

    dims = ("observation", "class")
    if ci_prob is not None:
        coords |= {"lower": (dims, values[..., -2]), "upper": (dims, values[..., -1])}
    if not return_draws:
        return xr.DataArray(values[..., 0], coords, dims, name="probability")
    chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]
    values = values[..., : chains * draws].reshape(*values.shape[:2], chains, draws)
    coords |= {dim: posterior[dim].to_numpy() for dim in ("chain", "draw")}
    result = xr.DataArray(values, coords, (*dims, "chain", "draw"), name="probability")
    return result.transpose("chain", "draw", ...)


def prediction_request(
    blueprint: Blueprint, X: Any, groups: Any, offset: Any, group_effects: bool = True
) -> Request:
    """Find the rows' groups and offset: as given, or else where they were in training."""
    training = blueprint.training if X is None else blueprint.sources
    if not group_effects:
        blueprint, groups = blueprint.without_groups(), {}

    def inherit(source: Any, what: str) -> Any:
        if X is None or is_reference(source):
            return source
        raise ValueError(f"The model was built with an array of {what}, so pass {what}= for X too.")

    if offset is not None and not blueprint.has_offset:
        raise ValueError("offset= was given, but the model was built without one.")
    if offset is None and blueprint.has_offset:
        offset = inherit(training.arguments["offset"], "offset")
    if groups is None:
        groups = {name: inherit(source, "groups") for name, source in training.groups.items()}
    rows = training.X if X is None else X
    request = make_request(_as_rows(rows, blueprint), groups, offset=offset)

    if hasattr(request.X, "columns"):
        needed = Request(None, {}, request.groups).named_columns
        purpose = "names a group (group_effects=False predicts without)"
        require_columns([str(name) for name in request.X.columns], needed, purpose)

    names = [group.name for group in blueprint.groups]
    if set(request.groups) == set(names):
        return request
    if len(request.groups) != len(names) or set(request.groups) & set(names):
        raise ValueError(
            f"groups= gives {examples(request.groups)}, but the model has "
            f"{examples(names) or 'no groups'}."
        )
    return Request(
        request.X, request.arguments, dict(zip(names, request.groups.values(), strict=True))
    )


def _as_rows(X: Any, blueprint: Blueprint) -> Any:
    """Read a lone row, as a frame's `.iloc[0]`, a dict of numbers or a vector, as a table."""
    columns = blueprint.encoding.columns
    if (
        isinstance(X, pd.Series)
        and blueprint.encoding.named
        and set(columns) <= set(X.index[:1000].map(str))
    ):
        return pd.DataFrame([X]).infer_objects()
    if isinstance(X, dict) and all(np.isscalar(value) for value in X.values()):
        return [X]
    if (
        isinstance(X, list | tuple | np.ndarray)
        and len(X) == len(columns) > 1
        and np.isscalar(X[0])
    ):
        return [list(X)]
    if isinstance(X, pd.Series) and X.name is None:
        return X.to_frame(columns[0])
    return X
