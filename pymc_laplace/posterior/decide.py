"""From class probabilities to the action of least expected loss."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_laplace.data.columns import examples


def decide(probabilities: Any, loss: Any = None) -> xr.Dataset:
    """Choose, for each observation, the action of least posterior expected loss.

    Parameters
    ----------
    probabilities : DataArray, DataFrame or array
        From `predict_proba`, or one row per observation and one column per class. Dimensions
        "chain" and "draw" are averaged over first. A lazy input gives a lazy result.
    loss : DataFrame, dict or array, optional
        One row per action and one column per true class. A DataFrame, or a dict from each action
        to its row, is matched by label, and its actions need not be classes. The actions of a
        square array are the classes, and of any other its row numbers. By default every error
        costs 1, so the action is the most probable class.

    Returns
    -------
    xarray.Dataset
        "action" and its "expected_loss" for each observation. Ties go to the earlier action.

    Examples
    --------
    >>> loss = {"launch": {0: 0, 1: 100}, "wait": {0: 1, 1: 1}}
    >>> decide([[0.999, 0.001], [0.9, 0.1]], loss)["action"].values.tolist()
    ['launch', 'wait']
    """
    probabilities = as_probabilities(probabilities)
    table = _as_loss_table(loss, probabilities.get_index("class"))
    # Text as a NumPy string type, which netCDF can save; mixed labels stay as they are.
    is_text = table.index.inferred_type == "string"
    actions = table.index.to_numpy(dtype=str if is_text else None)
    action, expected_loss = xr.apply_ufunc(
        _choose,
        probabilities,
        kwargs={"loss": table.to_numpy(), "actions": actions},
        input_core_dims=[["class"]],
        output_core_dims=[[], []],
        dask="parallelized",
        output_dtypes=[actions.dtype, np.float64],
        keep_attrs=False,
    )
    return xr.Dataset({"action": action, "expected_loss": expected_loss})


def _choose(
    probabilities: np.ndarray, loss: np.ndarray, actions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    # Loose enough for probabilities that were rounded for a report.
    sums_to_one = np.abs(probabilities.sum(axis=-1) - 1) < 0.02
    if not (sums_to_one.all() and (probabilities >= 0).all()):
        raise ValueError(
            "probabilities must have one column per class, and each row must be non-negative and "
            "sum to 1. Pass the whole result of predict_proba."
        )
    expected = probabilities @ loss.T
    return actions[expected.argmin(axis=-1)], expected.min(axis=-1)


def as_probabilities(probabilities: Any) -> xr.DataArray:
    """Return probabilities with a dimension "class", averaged over any draws."""
    if not isinstance(probabilities, xr.DataArray):
        if np.ndim(probabilities) not in (1, 2):
            raise ValueError("probabilities must have a row per observation, a column per class.")
        return xr.DataArray(probabilities, dims=("observation", "class")[-np.ndim(probabilities) :])
    if "class" not in probabilities.dims:
        raise ValueError(
            f"probabilities has dimensions {probabilities.dims} but no 'class'. Pass the whole "
            "result of predict_proba."
        )
    samples = [dim for dim in ("chain", "draw", "sample") if dim in probabilities.dims]
    return probabilities.mean(samples, skipna=False) if samples else probabilities


def _as_loss_table(loss: Any, classes: pd.Index) -> pd.DataFrame:
    """Return the losses with actions as the index, and the columns in the order of `classes`."""
    if loss is None:
        return pd.DataFrame(1 - np.eye(len(classes)), index=classes)
    if isinstance(loss, dict):
        rows = [
            row if hasattr(row, "keys") else pd.Series(row, index=classes) for row in loss.values()
        ]
        loss = pd.DataFrame([dict(row) for row in rows], index=list(loss))
    if isinstance(loss, xr.DataArray):
        loss = loss.transpose(..., "class").to_pandas()
    if isinstance(loss, pd.DataFrame):
        labels = loss.columns.tolist()
        if len(labels) != len(classes) or set(labels) != set(classes.tolist()):
            raise ValueError(
                f"loss has columns {examples(labels, 12)}, but needs one for each true class: "
                f"{examples(classes, 12)}. Its rows are the actions."
            )
        table = loss.iloc[:, [labels.index(label) for label in classes.tolist()]]
    else:
        loss = np.asarray(loss)
        if loss.ndim != 2 or loss.shape[1] != len(classes):
            raise ValueError(
                f"loss has shape {loss.shape}, but needs one row per action and one column for "
                f"each of the {len(classes)} classes."
            )
        table = pd.DataFrame(loss, index=classes if len(loss) == len(classes) else None)
    table = table.astype(np.float64)
    if table.empty or not np.isfinite(table.to_numpy()).all():
        raise ValueError("loss needs a finite number for every action and class.")
    return table
