"""K-fold cross-validation, by rows or by groups."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_laplace.bambi_models import is_bambi, pymc_model
from pymc_laplace.data.columns import examples
from pymc_laplace.errors import LaplaceError, LaplaceWarning
from pymc_laplace.fit import fit_quietly
from pymc_laplace.posterior.observations import (
    LogDensities,
    Observations,
    observations_of,
)

# An average of densities over fewer effective draws than this is off by about a third.
_FEWEST_DRAWS = 10


def kfold(
    model: Any = None,
    *,
    folds: Any = 10,
    by: Any = None,
    var_name: str | None = None,
    random_seed: int | np.random.Generator | None = None,
) -> Any:
    """Estimate predictive accuracy by fitting the model again without each part of the rows.

    Use it where `loo` warns, and to ask how well new groups are predicted. Rows run along the
    first axis of the observed variable. Each fit starts from the fit to all of them.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        By default, the model context.
    folds : int or array
        The number of parts, which is at most one for each row or group; or each row's part.
    by : str or array, optional
        Each row's group, or the name of a column or `pymc.Data` that holds it. A group's rows are
        left out together, so they are predicted as those of a new group.
    var_name : str, optional
        The observed variable, if there are several.
    random_seed : int or numpy.random.Generator, optional
        Fixes the parts and the draws. Give the same one to models that you compare.

    Returns
    -------
    arviz_stats.utils.ELPDData
        As from `loo`, with each observation's part in the coordinate ``fold`` of ``elpd_i``.
    """
    from arviz_stats.utils import ELPDDataLOOKFold

    observations = observations_of(pymc_model(model), var_name)
    rng = np.random.default_rng(random_seed)
    rows = observations.rows()
    groups = None if by is None else _codes(_column(model, observations, by), "by", observations)
    parts = _assign(folds, groups, rows, observations, rng)

    free = [block.rv.name for block in observations.graph.blocks]
    result = fit_quietly(observations.model, {*free, *observations.needed}, random_seed=rng)
    whole = result["posterior"].to_dataset()
    start, densities = _central_draw(whole[free]), observations.under(whole)
    fitted = _predictive(densities, np.arange(observations.shape[0]))[0][rows]
    elpd, draws = np.empty((2, *fitted.shape))
    count, total = int(parts.max()) + 1, np.bincount(rows, minlength=observations.shape[0])
    for part in range(count):
        held = parts == part
        held_rows, places = np.unique(rows[held], return_inverse=True)
        kept = np.bincount(rows[~held], minlength=len(total)) / np.maximum(total, 1)
        reduced = observations.reduced(kept)
        try:
            result = fit_quietly(reduced, observations.needed, initvals=start, random_seed=rng)
        except LaplaceError as error:
            raise LaplaceError(f"Without fold {part} of {count}: {error}") from error
        refitted = observations.under(result["posterior"].to_dataset())
        elpd[held], draws[held] = _predictive(refitted, held_rows)[:, places]

    if unreliable := int((~(draws >= _FEWEST_DRAWS)).sum()):
        warnings.warn(
            f"{unreliable} of {elpd.size} observations of '{observations.name}' are so unlikely "
            f"when left out that fewer than {_FEWEST_DRAWS} draws account for them, and their "
            "values in .elpd_i may be too low. Look for outliers, or use heavier tails.",
            LaplaceWarning,
            stacklevel=2,
        )
    fields = observations.summarise(elpd, fitted - elpd, repeated=True)
    fields["elpd_i"] = fields["elpd_i"].assign_coords(fold=(fields["elpd_i"].dims[0], parts))
    fields |= {"n_samples": densities.count, "warning": bool(unreliable), "good_k": None}
    return ELPDDataLOOKFold(**fields, n_folds=count)


def _predictive(densities: LogDensities, rows: np.ndarray) -> np.ndarray:
    """Return some rows' log predictive densities, and the effective number of draws in each."""
    parts = []
    with np.errstate(all="ignore"):
        for _, _, scored in densities.blocks(rows):
            top = scored.max(axis=-1, keepdims=True)
            ratios = np.exp(scored - np.where(np.isfinite(top), top, 0))
            total = ratios.sum(axis=-1)
            draws = total**2 / np.einsum("...i,...i->...", ratios, ratios)
            parts.append([top[..., 0] + np.log(total / densities.count), draws])
    return np.concatenate(parts, axis=1)


def _central_draw(posterior: xr.Dataset) -> dict[str, np.ndarray]:
    """Return the draw nearest the mean. The mean itself may break a constraint."""
    draws = {str(n): v.to_numpy().reshape(-1, *v.shape[2:]) for n, v in posterior.items()}
    flat = np.hstack([values.reshape(len(values), -1) for values in draws.values()])
    sd = flat.std(axis=0)
    nearest = np.square((flat - flat.mean(axis=0)) / np.where(sd > 0, sd, 1)).sum(axis=1).argmin()
    return {name: values[nearest] for name, values in draws.items()}


def _column(model: Any, observations: Observations, by: Any) -> Any:
    if not isinstance(by, str):
        return by
    columns = model.data if is_bambi(model) else observations.columns()
    if by not in columns:
        raise ValueError(
            f"by is {by!r}, which is not among {examples(list(columns))}. Pass one of these, or an "
            "array with each row's group."
        )
    return columns[by]


def _codes(labels: Any, what: str, observations: Observations) -> np.ndarray:
    """Return a code for each label, in order of appearance."""
    labels, rows = np.asarray(labels), observations.shape[0]
    if labels.shape != (rows,):
        raise ValueError(
            f"{what} has shape {labels.shape}; give one label for each of the {rows} rows of "
            f"'{observations.name}'."
        )
    codes, _ = pd.factorize(labels)
    if (codes < 0).any():
        raise ValueError(f"{what} is missing at row {codes.argmin()}. Give every row a label.")
    return codes


def _assign(
    folds: Any,
    groups: np.ndarray | None,
    rows: np.ndarray,
    observations: Observations,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return each observation's fold."""
    if np.ndim(folds):
        if groups is not None:
            raise ValueError("folds already gives each row's fold, so leave by out.")
        parts = pd.factorize(_codes(folds, "folds", observations)[rows])[0]
    elif not isinstance(folds, int | np.integer) or folds < 2:
        raise ValueError(f"folds is {folds!r}; use a whole number of at least 2.")
    else:
        units = np.arange(len(rows)) if groups is None else pd.factorize(groups[rows])[0]
        parts = (rng.permutation(units.max() + 1) % folds)[units]
    if parts.max() < 1:
        raise ValueError(
            f"All of '{observations.name}' falls in one fold, which leaves nothing to fit. "
            "Cross-validation needs two or more separate rows or groups."
        )
    return parts
