"""Measure how far fits are from a reference posterior."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from pymc_laplace.posterior.marginals import Marginals, line_up, posterior_of


def compare_posteriors(
    fits: Mapping[str, xr.DataTree],
    reference: xr.DataTree,
    *,
    var_names: Sequence[str] | None = None,
) -> pd.DataFrame:
    """Compare each parameter's marginal posterior under some fits with that under a reference.

    Parameters
    ----------
    fits : dict
        Results by name. Their numbers of chains and draws may differ.
    reference : xarray.DataTree
        The result to measure against, usually from `pymc.sample`.
    var_names : list of str, optional
        Variables, such as ``"beta"``, or elements, such as ``"beta[age]"``. By default, the
        variables that all the results have. Elements are matched by their coordinate labels.

    Returns
    -------
    pandas.DataFrame
        Indexed by ``parameter`` and ``fit``. A parameter that is constant in the reference has NaN.

        - ``mean_error``: the fit's mean less the reference's, in reference sd.
        - ``sd_ratio``: the fit's sd over the reference's.
        - ``distance``: the Wasserstein-1 distance between the marginals, in reference sd.
        - ``mcse_mean``, ``mcse_sd``: the Monte Carlo standard errors of the reference's own mean
          and sd, in reference sd. Differences of this size are noise.
        - ``time``, ``reference_time``: each posterior's ``sampling_time`` in seconds, if recorded.
    """
    marginals = line_up(fits, reference, var_names)
    mean, sd = marginals.pooled.mean(axis=1), marginals.sd
    noise = _monte_carlo_errors(marginals, reference)
    tables = [
        pd.DataFrame(
            {
                "parameter": marginals.labels,
                "fit": [name] * len(sd),
                "mean_error": (draws.mean(axis=1) - mean) / sd,
                "sd_ratio": draws.std(axis=1) / sd,
                "distance": marginals.distance(name),
                **noise,
                "time": _seconds(fits[name]),
                "reference_time": _seconds(reference),
            }
        )
        for name, draws in marginals.fits.items()
    ]
    return pd.concat(tables).sort_index(kind="stable").set_index(["parameter", "fit"])


def _monte_carlo_errors(marginals: Marginals, reference: xr.DataTree) -> dict[str, np.ndarray]:
    from arviz_stats.base import array_stats

    sd = marginals.sd
    varies = ~np.isnan(sd)
    # Standardised, as ArviZ takes draws with a very small range for a constant.
    draws = marginals.reference[varies] / sd[varies, None, None]
    # Resampled draws repeat in no order, which autocorrelations cannot see; the fit knows.
    fit = getattr(reference, "children", {}).get("fit", {})
    ess = float(fit["ess"]) if "ess" in fit else np.inf
    errors = {}
    for method, floor in (("mean", ess**-0.5), ("sd", (2 * ess) ** -0.5)):
        errors[f"mcse_{method}"] = error = np.full(len(sd), np.nan)
        # ArviZ needs four draws in a chain.
        if varies.any() and draws.shape[-1] >= 4:
            error[varies] = np.maximum(array_stats.mcse(draws, method=method), floor)
    return errors


def _seconds(result: xr.DataTree) -> float:
    return float(posterior_of(result).attrs.get("sampling_time", np.nan))
