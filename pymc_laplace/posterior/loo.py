"""Leave-one-out cross-validation by Pareto-smoothed importance sampling.

The method is that of Vehtari, Gelman and Gabry (2017), and the smoothing is ArviZ's.
"""

import warnings
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_observations
from scipy import special

from pymc_laplace.bambi_models import graph_posterior, pymc_model
from pymc_laplace.errors import LaplaceWarning
from pymc_laplace.fit import fit_quietly
from pymc_laplace.graph.constants import stored_constants
from pymc_laplace.models.blueprint import find_blueprint
from pymc_laplace.models.stored import blueprint_of
from pymc_laplace.posterior.observations import LogDensities, observations_of
from pymc_laplace.posterior.sigma_points import sigma_points

# Weights within this factor of each other have no tail to smooth. On large data nearly all rows
# are such, and ArviZ fits tails one row at a time.
_EVEN_WEIGHTS = 2.0
# With fewer log densities than this, computing them all costs no more than avoiding it.
_FEW_DENSITIES = 10_000_000


def loo(idata: xr.DataTree, model: Any = None, *, var_name: str | None = None) -> Any:
    """Estimate leave-one-out predictive accuracy by Pareto-smoothed importance sampling.

    The estimate needs draws from the posterior itself. If `idata` holds an uncorrected
    approximation, or lacks a free variable, the model is first fitted again with ``"auto"``.
    The log-likelihood is formed a block of rows at a time and not stored.

    A builder's row with ``weights=3`` counts as three observations, each left out alone. A
    generative model is scored by p(y | x), so that it compares with a regression.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `laplace_fit`, `pymc.sample` or a Bambi model's ``fit``.
    model : pymc.Model or bambi.Model, optional
        The model that was fitted. By default, the model context.
    var_name : str, optional
        The observed variable, if there are several.

    Returns
    -------
    arviz_stats.utils.ELPDData
        With pointwise values and Pareto k. A dict of these goes to `arviz.compare`.
        k is 0 for an observation whose weights are within a factor of 2, and need no smoothing.
    """
    from arviz_stats.utils import ELPDDataLOO

    graph = pymc_model(model)
    _check_data(idata, graph)
    observations = observations_of(graph, var_name)
    posterior = graph_posterior(idata, model)
    fit: Any = idata.children.get("fit", xr.Dataset())
    if fit.attrs.get("approximation", "auto") != "auto" or observations.needed - posterior.keys():
        idata = fit_quietly(graph, observations.needed, random_seed=0)
        posterior, fit = idata["posterior"].to_dataset(), idata["fit"]
    ess = float(fit["ess"]) if "ess" in fit else _mean_ess(posterior[sorted(observations.needed)])

    with np.errstate(all="ignore"):
        densities = observations.under(posterior)
        elpd, pareto_k, p = _leave_each_out(densities, observations.shape, ess / densities.count)
    pareto_k = observations.label(pareto_k)
    good_k = min(1 - 1 / np.log10(densities.count), 0.7)
    if unreliable := int((pareto_k > good_k).sum()):
        warnings.warn(
            f"{unreliable} of {pareto_k.size} observations of '{observations.name}' have Pareto k "
            f"above {good_k:.2f}: each moves the posterior too much for its leave-one-out value "
            "to be trusted. See .pareto_k, and use kfold instead.",
            LaplaceWarning,
            stacklevel=2,
        )
    return ELPDDataLOO(
        **observations.summarise(elpd, p),
        n_samples=densities.count,
        warning=bool(unreliable),
        good_k=good_k,
        pareto_k=pareto_k,
    )


def _leave_each_out(
    densities: LogDensities, shape: tuple[int, ...], efficiency: float
) -> np.ndarray:
    """Return elpd, Pareto k and p, each with a value for every observation."""
    from arviz_stats.base import array_stats

    result = np.zeros((3, *shape))
    left = np.ones(shape[0], dtype=bool)
    # A row that barely moves the posterior depends on the draws only through two moments.
    many = densities.heads is not None and result[0].size * densities.count > _FEW_DENSITIES
    if many and (rule := sigma_points(densities.heads or ())):
        for rows, removed, scored in densities.blocks(np.arange(shape[0]), rule.points):
            result[0, rows], result[2, rows], even = _unsmoothed(removed, scored, rule.weights)
            left[rows] = ~even.reshape(len(rows), -1).all(axis=1)

    equal = np.full(densities.count, 1 / densities.count)
    for rows, removed, scored in densities.blocks(np.flatnonzero(left)):
        elpd, p, even = _unsmoothed(removed, scored, equal)
        pareto_k = np.zeros_like(elpd)
        if not even.all():
            log_weights, pareto_k[~even] = array_stats.psislw(removed[~even], r_eff=efficiency)
            smoothed = special.logsumexp(log_weights + scored[~even], axis=-1)
            p[~even] = special.logsumexp(scored[~even], axis=-1, b=equal) - smoothed
            elpd[~even] = smoothed
        result[:, rows] = elpd, pareto_k, p
    return result


def _unsmoothed(
    removed: np.ndarray, scored: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return elpd and p by plain importance sampling, and whether its weights are even."""
    top, bottom = removed.max(axis=-1), removed.min(axis=-1)
    even = top - bottom < np.log(_EVEN_WEIGHTS)
    ratios = np.exp(top[..., None] - removed)
    if scored is removed:
        elpd = top - np.log(ratios @ weights)
        return elpd, top + np.log(np.reciprocal(ratios, out=ratios) @ weights) - elpd, even
    top, bottom = scored.max(axis=-1), scored.min(axis=-1)
    densities = np.exp(scored - top[..., None])
    elpd = top + np.log((ratios * densities) @ weights / (ratios @ weights))
    p = top + np.log(densities @ weights) - elpd
    return elpd, p, even & (top - bottom < np.log(_EVEN_WEIGHTS))


def _check_data(idata: xr.DataTree, model: pm.Model) -> None:
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise TypeError("idata has no posterior. Pass a result of laplace_fit or pm.sample.")
    if find_blueprint(model) is not None:
        blueprint_of(idata, model, same_rows=True)
    data = {"observed_data": find_observations(model), "constant_data": stored_constants(model)}
    for group, arrays in data.items():
        stored: Any = idata.children.get(group, {})
        for name in (name for name in arrays if name in stored):
            fitted, present = stored[name].to_numpy(), np.atleast_1d(arrays[name])
            if not np.array_equal(np.atleast_1d(fitted), present, equal_nan=True):
                raise ValueError(
                    f"The model's '{name}' has other observations than the fit's. Pass the model "
                    "that was fitted, with the data that it had then."
                )


def _mean_ess(posterior: xr.Dataset) -> float:
    from arviz_stats import ess

    sizes = ess(posterior, method="mean").data_vars.values()
    return float(np.nanmean(np.concatenate([size.to_numpy().ravel() for size in sizes])))
