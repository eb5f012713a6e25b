"""Assemble draws and diagnostics into an ArviZ result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from arviz_base import dict_to_dataset
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_observations

from pymc_laplace.graph.constants import stored_constants
from pymc_laplace.inference.posterior import Posterior
from pymc_laplace.inference.weights import Evidence

#: The layout of a result. A change that old files do not fit needs a new number and a migration.
FORMAT_VERSION = 2


def fit_group(
    posterior: Posterior, evidence: Evidence, labels: Sequence[str], attrs: Mapping[str, Any]
) -> xr.Dataset:
    """Hold the Laplace approximation and what was measured of it."""
    sample = posterior.sample
    scalars = {
        "log_evidence": evidence.value,
        "log_evidence_error": evidence.error,
        "pareto_k": sample.pareto_k,
        "ess": sample.ess,
        "normal_mean_error": posterior.mean_error,
        "normal_sd_error": posterior.sd_error,
    }
    return xr.Dataset(
        {
            "mean_vector": ("rows", posterior.mean),
            "covariance_matrix": (("rows", "columns"), posterior.covariance),
            **{name: float(value) for name, value in scalars.items()},
            "modes": posterior.modes,
        },
        coords={"rows": list(labels), "columns": list(labels)},
        attrs={
            "method": sample.method,
            "log_evidence_method": evidence.method,
            "format_version": FORMAT_VERSION,
            **attrs,
        },
    )


def assemble(
    model: pm.Model, draws: Mapping[str, np.ndarray], chains: int, fit: xr.Dataset
) -> xr.DataTree:
    """Lay draws and data out as `pm.sample` does, beside the `fit` group."""
    coords, dims = coords_and_dims_for_inferencedata(model)
    by_chain = {
        name: values.reshape(chains, len(values) // chains, *values.shape[1:])
        for name, values in draws.items()
    }
    groups = {}
    for name, arrays, sample_dims in (
        ("posterior", by_chain, ["chain", "draw"]),
        ("observed_data", find_observations(model), []),
        ("constant_data", stored_constants(model), []),
    ):
        if arrays:
            groups[name] = dict_to_dataset(
                arrays,
                coords=coords,
                dims=dims,
                sample_dims=sample_dims,
                check_conventions=False,
                attrs={"inference_library": "pymc_laplace"},
            )
    return xr.DataTree.from_dict(groups | {"fit": fit})
