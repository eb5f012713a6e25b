"""Posterior probabilities of models, from their evidences."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from pymc_laplace.models.fingerprint import same_outcomes
from pymc_laplace.models.stored import stored_fingerprint


def model_probabilities(
    fits: Mapping[str, xr.DataTree], prior: Mapping[str, float] | None = None
) -> pd.DataFrame:
    """Turn evidences into posterior model probabilities, P(M | y) ∝ p(y | M) P(M).

    Parameters
    ----------
    fits : dict
        Results of `laplace_fit` on the same observations, by model name.
    prior : dict, optional
        Prior weights by model name. By default they are equal.

    Returns
    -------
    pandas.DataFrame
        ``probability``, ``log_evidence``, its Monte Carlo ``error`` and its ``method``, with the
        most probable model first.
    """
    rows = {}
    first = next(iter(fits), None)
    if first is None:
        raise ValueError("fits is empty. Pass {name: result} for each model.")
    for name, result in fits.items():
        if "fit" not in result.children or "log_evidence" not in result["fit"]:
            raise ValueError(f"'{name}' has no evidence. Fit it with laplace_fit.")
        fit = result["fit"]
        if fit.attrs["log_evidence_method"] == "undefined":
            raise ValueError(
                f"'{name}' has an improper prior, or one that a constraint cuts, or too uncertain "
                "an estimate, so its evidence is undefined. Compare the models with loo."
            )
        if not _same_observations(result, fits[first]):
            raise ValueError(
                f"'{name}' and '{first}' were fitted to different observations. Evidences compare "
                "only on the same data, on the same scale."
            )
        rows[name] = {
            "log_evidence": float(fit["log_evidence"]),
            "error": float(fit["log_evidence_error"]),
            "method": fit.attrs["log_evidence_method"],
        }
    table = pd.DataFrame.from_dict(rows, orient="index")
    weights = pd.Series(prior or dict.fromkeys(fits, 1.0), dtype=float).reindex(table.index)
    if not (weights > 0).all():
        raise ValueError(f"prior needs a positive weight for each of {list(fits)}.")
    table.insert(0, "probability", special.softmax(table["log_evidence"] + np.log(weights)))
    return table.sort_values("probability", ascending=False)


def _same_observations(*results: xr.DataTree) -> bool:
    """Compare observed values regardless of their order and, for labels, of their codes."""
    fingerprints = [found for found in map(stored_fingerprint, results) if found is not None]
    if len(fingerprints) == len(results):
        return same_outcomes(*fingerprints)
    first, second = map(_observed_values, results)
    return first.shape == second.shape and np.allclose(first, second, atol=0, equal_nan=True)


def _observed_values(result: xr.DataTree) -> np.ndarray:
    observed = result.children.get("observed_data", xr.Dataset()).data_vars.values()
    if not observed and (fingerprint := stored_fingerprint(result)):
        return np.sort([*fingerprint["counts"], *fingerprint.get("predictors", [])])
    values = np.concatenate([np.empty(0), *(v.to_numpy().ravel() for v in observed)])
    distinct, counts = np.unique(values, return_counts=True)
    return np.sort(counts if np.array_equal(distinct, np.arange(len(distinct))) else values)
