"""Assemble draws and diagnostics into an ArviZ result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from arviz_base import dict_to_dataset
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_observations

from pymc_laplace.graph.constants import stored_constants
from pymc_laplace.inference.diagnostics.weights import Evidence
from pymc_laplace.inference.laplace import Laplace
from pymc_laplace.inference.samplers.sample import Sample

#: The layout of a result. A change that old files do not fit needs a new number and a migration.
FORMAT_VERSION = 2


def fit_group(
    laplace: Laplace,
    sample: Sample,
    evidence: Evidence,
    labels: Sequence[str],
    attrs: Mapping[str, Any],
) -> xr.Dataset:
    """Hold the Laplace approximation and what was measured of it."""
    scalars = {
        "log_evidence": evidence.value,
        "log_evidence_error": evidence.error,
        "pareto_k": sample.pareto_k,
        "ess": sample.ess,
        "r_hat": sample.r_hat,
        "normal_mean_error": laplace.mean_error,
        "normal_sd_error": laplace.sd_error,
    }
    return xr.Dataset(
        {
            "mean_vector": ("rows", laplace.mean),
            "covariance_matrix": (("rows", "columns"), laplace.covariance),
            **{name: float(value) for name, value in scalars.items()},
            "modes": laplace.modes,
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
    model: pm.Model, draws: Mapping[str, np.ndarray], sample: Sample, chains: int, fit: xr.Dataset
) -> xr.DataTree:
    """Lay draws and data out as `pm.sample` does, beside the `fit` group."""
    coords, dims = coords_and_dims_for_inferencedata(model)
    # Draws that no chain made cannot have diverged, and ArviZ's plots ask.
    stats = {"diverging": np.zeros(sample.points.shape[1], bool), **sample.stats}
    by_chain, stats = (
        {name: a.reshape(chains, len(a) // chains, *a.shape[1:]) for name, a in arrays.items()}
        for arrays in (draws, stats)
    )
    groups = {}
    for name, arrays, sample_dims in (
        ("posterior", by_chain, ["chain", "draw"]),
        ("sample_stats", stats, ["chain", "draw"]),
        ("observed_data", find_observations(model), []),
        ("constant_data", stored_constants(model), []),
    ):
        if arrays:
            groups[name] = dict_to_dataset(
                arrays,
                coords=coords,
                dims={} if arrays is stats else dims,
                sample_dims=sample_dims,
                check_conventions=False,
                attrs={"inference_library": "pymc_laplace"},
            )
    return xr.DataTree.from_dict(groups | {"fit": fit})
