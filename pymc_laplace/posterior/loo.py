"""Choose between models: by leave-one-out prediction, or by evidence."""

import warnings
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_laplace.errors import LaplaceWarning
from pymc_laplace.fit import laplace_fit
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.pointwise import log_likelihood_blocks

# Weights within this factor of each other have no tail to smooth. On large data nearly all rows
# are such, and ArviZ fits tails one row at a time.
_EVEN_WEIGHTS = 1.5


def loo(idata: xr.DataTree, model: pm.Model | None = None, *, var_name: str | None = None) -> Any:
    """Estimate leave-one-out predictive accuracy by Pareto-smoothed importance sampling.

    The estimate needs draws from the posterior itself. If `idata` holds an uncorrected
    approximation, or lacks a free variable, the model is first fitted again with ``"auto"``.
    The log-likelihood is formed a block of rows at a time and not stored.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `laplace_fit` or `pymc.sample`.
    model : pymc.Model, optional
        The model that was fitted. By default, the model context.
    var_name : str, optional
        The observed variable, if there are several.

    Returns
    -------
    arviz_stats.utils.ELPDData
        With pointwise values and Pareto k. A dict of these goes to `arviz.compare`.
        k is 0 for a row whose weights are within a factor of 1.5, and so need no smoothing.
    """
    from arviz_stats.utils import ELPDDataLOO

    model = pm.modelcontext(model)
    name = _observed_name(model, var_name)
    graph = ModelGraph(model, np.random.default_rng(0), transformed=False)
    free = [block.rv.name for block in graph.blocks]
    fit = idata["fit"] if "fit" in idata.children else None
    uncorrected = fit is not None and fit.attrs.get("approximation", "auto") != "auto"
    if uncorrected or not set(free) <= set(idata["posterior"].data_vars):
        idata = laplace_fit(model, var_names=free, random_seed=0, quiet=True)
        fit = idata["fit"]
    posterior = idata["posterior"].to_dataset()[free].transpose(..., "chain", "draw")
    count = posterior.sizes["chain"] * posterior.sizes["draw"]
    draws = {v: posterior[v].to_numpy().reshape(*posterior[v].shape[:-2], count) for v in free}
    ess = fit["ess"] if fit is not None and "ess" in fit else _mean_ess(posterior)

    with np.errstate(all="ignore"):
        blocks = log_likelihood_blocks(graph, name, draws)
        parts = [_leave_out(block, float(ess) / count) for block in blocks]
    observed = idata["observed_data"].get(name) if "observed_data" in idata.children else None
    elpd_i, pareto_k, p_i = (_like(observed, values) for values in np.concatenate(parts, axis=1))

    good_k = min(1 - 1 / np.log10(count), 0.7)
    if unreliable := int((pareto_k > good_k).sum()):
        warnings.warn(
            f"{unreliable} of {elpd_i.size} observations of '{name}' have Pareto k above "
            f"{good_k:.2f}: each moves the posterior too much for its leave-one-out value to be "
            "trusted. See .pareto_k, and refit without them or use K-fold cross-validation.",
            LaplaceWarning,
            stacklevel=2,
        )
    return ELPDDataLOO(
        elpd=float(elpd_i.sum()),
        se=float(np.sqrt(elpd_i.size * elpd_i.var())),
        p=float(p_i.sum()),
        n_samples=count,
        n_data_points=elpd_i.size,
        scale="log",
        warning=bool(unreliable),
        good_k=good_k,
        elpd_i=elpd_i,
        pareto_k=pareto_k,
    )


def _leave_out(log_likelihood: np.ndarray, efficiency: float) -> np.ndarray:
    """Return elpd, Pareto k and p for each observation, from its values at every draw."""
    from arviz_stats.base import array_stats

    top = log_likelihood.max(axis=-1)
    ratios = np.exp(log_likelihood - top[..., None])
    fitted = top + np.log(ratios.mean(axis=-1))
    elpd = top - np.log(np.reciprocal(ratios, out=ratios).mean(axis=-1))
    result = np.stack([elpd, np.zeros_like(elpd), fitted - elpd])
    uneven = ~(ratios.max(axis=-1) < _EVEN_WEIGHTS)
    if uneven.any():
        result[:, uneven] = array_stats.loo(log_likelihood[uneven][:, None], r_eff=efficiency)
    return result


def _observed_name(model: pm.Model, var_name: str | None) -> str:
    names = [variable.name for variable in model.observed_RVs or model.potentials]
    if var_name is not None and var_name in names:
        return var_name
    if var_name is None and len(names) == 1:
        return names[0]
    raise ValueError(f"Set var_name to one of the model's observed variables: {names}.")


def _mean_ess(posterior: xr.Dataset) -> float:
    from arviz_stats import ess

    sizes = ess(posterior, method="mean").data_vars.values()
    return float(np.nanmean(np.concatenate([size.to_numpy().ravel() for size in sizes])))


def _like(observed: Any, values: np.ndarray) -> xr.DataArray:
    """Label pointwise values with the observed variable's leading dims."""
    if observed is None or observed.shape[: values.ndim] != values.shape:
        return xr.DataArray(values)
    dims = observed.dims[: values.ndim]
    return xr.DataArray(values, {d: observed[d] for d in dims if d in observed.coords}, dims)
