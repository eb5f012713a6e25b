"""One table of a fit, for a report."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_laplace.models.blueprint import Blueprint, find_blueprint, smooth_stem
from pymc_laplace.models.stored import blueprint_of, stored_blueprint, stored_fingerprint
from pymc_laplace.posterior.marginals import (
    SAMPLE_DIMS,
    interval_ends,
    posterior_of,
    read_parameters,
)

# A column's scale is needed only to a power of ten.
_MEASURED_ROWS = 20_000
# A variable with a value for each of more observations than this would swamp the table.
_FEW_ROWS = 20


def summary(
    idata: xr.DataTree,
    *,
    model: pm.Model | None = None,
    var_names: Sequence[str] | None = None,
    ci_prob: float = 0.9,
) -> pd.DataFrame:
    """Tabulate estimates, intervals, odds ratios and the fit's diagnostics.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `laplace_fit` or `pymc.sample`.
    model : pymc.Model, optional
        The builder's model, for a result that does not hold its blueprint.
    var_names : list of str, optional
        Variables, such as ``"beta"``, or elements, such as ``"beta[age]"``. By default, a builder's
        coefficients, cutpoints, and the sds and correlations of its groups and smooths; and of
        any other model, all but those with a value for each of over 20 observations.
    ci_prob : float, default 0.9
        The mass of the equal-tailed credible intervals.

    Returns
    -------
    pandas.DataFrame
        Indexed by ``parameter``. Its ``attrs`` hold all the diagnostics of the ``fit`` group.

        - ``mean``, ``sd``, ``lower``, ``upper``: of the parameter itself.
        - ``step``, ``odds_ratio``, ``odds_lower``, ``odds_upper``: for coefficients in log odds,
          the median and interval of exp(step × β). The step is 1 for an indicator, and otherwise
          the largest power of ten within two of the column's sds. Parts of a curve have none.
        - ``ess`` and ``pareto_k`` of the fit or, for `pymc.sample`, ``ess`` and ``r_hat``.
    """
    posterior, ends = posterior_of(idata), interval_ends(ci_prob)
    is_built = find_blueprint(model or pm.Model.get_context(error_if_none=False)) is not None
    blueprint = blueprint_of(idata, model) if is_built else stored_blueprint(idata)
    if var_names is None:
        var_names = [name for name in _reported(idata, blueprint) if name in posterior] or None
    labels, by_chain = read_parameters(posterior, var_names)
    draws = by_chain.reshape(len(labels), -1)
    table = pd.DataFrame(
        np.column_stack([draws.mean(axis=1), draws.std(axis=1), *np.quantile(draws, ends, 1)]),
        pd.Index(labels, name="parameter"),
        ["mean", "sd", "lower", "upper"],
    )
    if blueprint and blueprint.link.has_odds and blueprint.features and "beta" in posterior:
        table["step"] = steps = _steps(idata, blueprint).reindex(labels).to_numpy()
        with np.errstate(over="ignore"):
            ratios = np.exp(np.quantile(draws, [0.5, *ends], axis=1) * steps)
        table[["odds_ratio", "odds_lower", "odds_upper"]] = ratios.T
    return _with_diagnostics(table, idata, by_chain)


def _reported(idata: xr.DataTree, blueprint: Blueprint | None) -> list[str]:
    if blueprint is None:
        observed = getattr(idata, "children", {}).get("observed_data", xr.Dataset())
        # By length, since dims need not be named.
        rows = {len(v) for v in observed.data_vars.values() if v.ndim and len(v) > _FEW_ROWS}
        return [
            str(name)
            for name, variable in posterior_of(idata).items()
            if rows.isdisjoint(n for dim, n in variable.sizes.items() if dim not in SAMPLE_DIMS)
        ]
    if blueprint.link.is_generative:
        return ["shares", "mu", "sigma", "covariance"]
    groups = [f"{group.dim}_{kind}" for group in blueprint.groups for kind in ("sd", "corr")]
    smooths = [f"{smooth_stem(smooth)}_sd" for smooth in blueprint.encoding.smooths]
    return ["beta", "cutpoints", *groups, *smooths]


def _steps(idata: xr.DataTree, blueprint: Blueprint) -> pd.Series:
    """Return the step of each coefficient that has an odds ratio, by its label."""
    encoding, beta = blueprint.encoding, posterior_of(idata)[["beta"]]
    beta = beta.transpose(*SAMPLE_DIMS, "feature", ...)
    labels, draws = read_parameters(beta, None)
    sd = draws.std(axis=(1, 2)).reshape(len(blueprint.features), -1)
    first = int(blueprint.intercept)
    if (X := _training_columns(idata)) is not None:
        # A column of whole numbers does not move by less than one.
        spread = np.maximum(X.std(axis=0), (X.round() == X).all(axis=0))
    else:
        # A coefficient's sd is about 2 / (√rows × its column's), and indicators stay at 1.
        rows = (stored_fingerprint(idata) or {}).get("rows", np.nan)
        spread = 2 / (np.sqrt(rows) * sd[first:].mean(axis=1))
        spread = np.where((spread > 3) | (spread < 1e-3), spread, 1.0)
    steps = 10.0 ** np.floor(np.log10(2 * np.where(spread > 0, spread, 1)))

    smoothed = {smooth.expression.text for smooth in encoding.smooths}
    curved = {
        product.term
        for product in encoding.products or ()
        for part in product.parts
        if part.expression.text in smoothed or (part.levels is None and part.size > 1)
    }
    steps[[term in curved for term in encoding.terms]] = np.nan
    steps = np.repeat(np.r_[[np.nan] * first, steps], sd.shape[1])
    return pd.Series(steps, labels).groupby(level=0).first()


def _training_columns(idata: xr.DataTree) -> np.ndarray | None:
    """Return some evenly spread rows of the features, unless they are sparse or in Dask."""
    stored: Any = getattr(idata, "children", {}).get("constant_data", {})
    if "X" not in stored:
        return None
    return stored["X"][:: len(stored["X"]) // _MEASURED_ROWS + 1].to_numpy()


def _with_diagnostics(table: pd.DataFrame, idata: Any, draws: np.ndarray) -> pd.DataFrame:
    fit = getattr(idata, "children", {}).get("fit")
    if fit is not None and "ess" in fit:
        scalars = {name: value.item() for name, value in fit.data_vars.items() if not value.ndim}
        table = table.assign(ess=np.round(scalars["ess"]), pareto_k=scalars["pareto_k"])
        table.attrs = {"method": fit.attrs["method"], **scalars}
        return table
    from arviz_stats.base import array_stats

    with np.errstate(all="ignore"):
        return table.assign(ess=array_stats.ess(draws).round(), r_hat=array_stats.rhat(draws))
