"""Read results as labelled scalar parameters, lined up with those of a reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_laplace.data.columns import examples

SAMPLE_DIMS = ("chain", "draw")


@dataclass(frozen=True)
class Marginals:
    """The draws of the same parameters under a reference and under each fit."""

    labels: list[str]
    reference: np.ndarray  # (parameter, chain, draw)
    fits: dict[Any, np.ndarray]  # (parameter, sample) each

    @property
    def pooled(self) -> np.ndarray:
        """The reference's draws as (parameter, sample)."""
        return self.reference.reshape(len(self.labels), -1)

    @property
    def sd(self) -> np.ndarray:
        """The reference's sds; NaN for a constant, such as a correlation matrix's diagonal."""
        varies = np.ptp(self.pooled, axis=1) > 1e-14 * np.abs(self.pooled).max(axis=1)
        return np.where(varies, self.pooled.std(axis=1), np.nan)

    def distance(self, name: Any) -> np.ndarray:
        """Return a fit's Wasserstein-1 distances from the reference, in reference sd."""
        # SciPy's function takes one parameter at a time. All share the quantile functions' steps.
        ours, theirs = np.sort(self.fits[name]), np.sort(self.pooled)
        n, m = ours.shape[1], theirs.shape[1]
        steps = np.union1d(np.arange(n + 1) * m, np.arange(m + 1) * n)
        gaps = np.abs(ours[:, steps[:-1] // m] - theirs[:, steps[:-1] // n])
        return gaps @ (np.diff(steps) / (n * m)) / self.sd


def posterior_of(result: Any, what: str = "idata") -> xr.Dataset:
    """Return the posterior group of a result, which may be that group already."""
    if isinstance(result, xr.DataTree):
        result = result.children.get("posterior", result).to_dataset()
    if not isinstance(result, xr.Dataset) or not set(SAMPLE_DIMS) <= set(result.dims):
        raise TypeError(
            f"{what} has no posterior with dimensions 'chain' and 'draw'. Pass a result of "
            "laplace_fit or pm.sample."
        )
    return result


def interval_ends(ci_prob: float) -> list[float]:
    """Return the probabilities at the ends of an equal-tailed interval."""
    if not 0 < ci_prob < 1:
        raise ValueError(f"ci_prob is {ci_prob!r}; use a number between 0 and 1, such as 0.9.")
    return [(1 - ci_prob) / 2, (1 + ci_prob) / 2]


def line_up(fits: Mapping, reference: Any, var_names: Sequence[str] | None) -> Marginals:
    """Match the fits' parameters to the reference's by name and coordinate label."""
    if isinstance(fits, xr.DataTree | xr.Dataset) or not isinstance(fits, Mapping) or not fits:
        raise TypeError("fits must be a dict of one or more results by name: {'normal': idata}.")
    standard = posterior_of(reference, "reference")
    posteriors = {name: posterior_of(fit, f"Fit {name!r}") for name, fit in fits.items()}
    selection = _select(standard, list(posteriors.values()), var_names, "the reference")

    def gather(posterior: xr.Dataset, what: str) -> np.ndarray:
        return np.concatenate(
            [_read(posterior, standard[name], labels, what) for name, labels in selection.items()]
        )

    labels = [label for labels in selection.values() for label in labels]
    draws = {
        name: gather(posterior, f"Fit {name!r}").reshape(len(labels), -1)
        for name, posterior in posteriors.items()
    }
    return Marginals(labels, gather(standard, "The reference"), draws)


def read_parameters(
    posterior: xr.Dataset, var_names: Sequence[str] | None
) -> tuple[list[str], np.ndarray]:
    """Return the chosen elements' labels, and their draws as (parameter, chain, draw)."""
    selection = _select(posterior, [], var_names, "the posterior")
    draws = [_read(posterior, posterior[n], labels, "The fit") for n, labels in selection.items()]
    return [label for labels in selection.values() for label in labels], np.concatenate(draws)


def _labels(variable: xr.DataArray) -> list[str]:
    """Name the elements as the `fit` group does; as text, since netCDF may change a type."""
    axes = [variable[dim].values.tolist() for dim in variable.dims if dim not in SAMPLE_DIMS]
    if not axes:
        return [str(variable.name)]
    return [f"{variable.name}[{','.join(map(str, index))}]" for index in product(*axes)]


def _select(
    standard: xr.Dataset, posteriors: list[xr.Dataset], var_names: Sequence[str] | None, what: str
) -> dict[str, list[str]]:
    """Return the wanted elements' labels by variable."""
    available = {
        str(name): _labels(variable)
        for name, variable in standard.data_vars.items()
        if set(SAMPLE_DIMS) <= set(variable.dims) and variable.dtype.kind in "biuf"
    }
    if var_names is None:
        var_names = [name for name in available if all(name in other for other in posteriors)]
    owners = {label: name for name, labels in available.items() for label in labels}
    selection: dict[str, list[str]] = {}
    for name in dict.fromkeys([var_names] if isinstance(var_names, str) else var_names):
        if name in available:
            selection[name] = list(available[name])
        elif name not in owners:
            raise ValueError(
                f"var_names has {name!r}, which is not in {what}. Name a variable "
                f"({examples(available, 12)}) or an element ({examples(owners, 12)})."
            )
        elif name not in selection.setdefault(owners[name], []):
            selection[owners[name]].append(name)
    if not any(selection.values()):
        raise ValueError(
            f"There is no variable to compare: {what} has {examples(available, 12)}. "
            "Pass fits of the same model."
        )
    return selection


def _read(posterior: xr.Dataset, like: xr.DataArray, labels: list[str], what: str) -> np.ndarray:
    """Return some elements of the variable that `like` is in the reference."""
    remedy = "Pass fits of the same model, or leave it out with var_names=."
    if like.name not in posterior:
        raise ValueError(f"{what} has no variable {like.name!r}. {remedy}")
    variable = posterior[like.name]
    if set(variable.dims) == set(like.dims):
        variable = variable.transpose(*like.dims)
    variable = variable.transpose(..., *SAMPLE_DIMS)
    values = variable.to_numpy().astype(np.float64, copy=False).reshape(-1, *variable.shape[-2:])
    if (found := _labels(variable)) != labels:
        position = pd.Series(range(len(found)), index=found)
        if missing := [label for label in labels if label not in position.index]:
            raise ValueError(
                f"{what} has no {examples(missing)}; it has {examples(found)}. {remedy}"
            )
        if len(rows := position[labels]) != len(labels):
            raise ValueError(f"{what} repeats labels of {like.name!r}. Make its coords unique.")
        values = values[rows.to_numpy()]
    if not (finite := np.isfinite(values).all(axis=(1, 2))).all():
        raise ValueError(
            f"{what} has draws of {labels[finite.argmin()]} that are not finite. Leave it out "
            "with var_names=."
        )
    return values
