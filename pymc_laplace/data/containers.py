"""Bring the containers that people keep data in to a few standard ones."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

type Matrix = np.ndarray | sparse.csr_matrix
type Predictors = pd.DataFrame | Matrix


def library(value: Any) -> str:
    """Name the package that a value comes from, without importing any."""
    return re.split(r"[._]", type(value).__module__)[0]


def as_predictors(X: Any) -> Predictors:
    """Return X as a frame with text column names, a numeric 2-D array or a CSR matrix."""
    if sparse.issparse(X):
        X = sparse.csr_matrix(X.reshape(-1, 1) if X.ndim == 1 else X, dtype=np.float64)
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        return X
    X = _to_pandas_or_numpy(X)
    if isinstance(X, pd.Series):
        X = X.to_frame("x0" if X.name is None else X.name)
    if isinstance(X, np.ndarray):
        if X.ndim not in (1, 2):
            raise ValueError(f"X has shape {X.shape}. Give one row per observation.")
        X = X[:, None] if X.ndim == 1 else X
        return X if X.dtype.kind in "biuf" else pd.DataFrame(X, columns=positional_names(X))
    if X.columns.inferred_type != "string":
        X = X.set_axis([str(name) for name in X.columns], axis=1)
    if X.columns.has_duplicates:
        name = X.columns[X.columns.duplicated()][0]
        raise ValueError(f"X has more than one column named {name!r}. Rename or drop one.")
    return X


def as_column(values: Any, what: str) -> pd.Series:
    """Return one value per row as a Series."""
    values = _to_pandas_or_numpy(values)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values.iloc[:, 0] if isinstance(values, pd.DataFrame) else values[:, 0]
    if values.ndim != 1:
        raise ValueError(f"{what} has shape {values.shape}. Give one value per row.")
    return pd.Series(values, copy=False)


def positional_names(X: Matrix) -> list[str]:
    """Name the columns of a matrix."""
    return [f"x{column}" for column in range(X.shape[1])]


def column_names(X: Predictors) -> list[str]:
    """Return a frame's column names, or a matrix's positional ones."""
    return list(X.columns) if isinstance(X, pd.DataFrame) else positional_names(X)


def row_index(X: Predictors) -> pd.Index:
    """Return a frame's index, or a matrix's row numbers."""
    return X.index if isinstance(X, pd.DataFrame) else pd.RangeIndex(X.shape[0])


def take_rows(X: Predictors, rows: slice | np.ndarray) -> Predictors:
    """Select rows by position."""
    return X.iloc[rows] if isinstance(X, pd.DataFrame) else X[rows]


def _to_pandas_or_numpy(data: Any) -> pd.DataFrame | pd.Series | np.ndarray:
    if isinstance(data, pd.DataFrame | pd.Series):
        return data
    if isinstance(data, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(data)
    if not isinstance(data, np.ndarray | list | tuple | Mapping):
        import narwhals as nw

        wrapped = nw.from_native(data, allow_series=True, pass_through=True)
        if isinstance(wrapped, nw.DataFrame | nw.LazyFrame | nw.Series):
            return _from_narwhals(wrapped)
        if library(data) == "pyarrow":
            return data.to_pandas()
    if isinstance(data, np.ma.MaskedArray) and data.mask.any():
        return np.where(data.mask, np.nan if data.dtype.kind in "biuf" else None, data.data)  # type: ignore[arg-type]
    if isinstance(data, Mapping) or (isinstance(data, np.ndarray) and data.dtype.names):
        return pd.DataFrame(data)
    if isinstance(data, list | tuple):
        if data and isinstance(data[0], Mapping):
            return pd.DataFrame(data)
        array = np.asarray(data)
        # NumPy turns the numbers in a mixed list, and NaN, into text.
        return np.asarray(data, dtype=object) if array.dtype.kind == "U" else array
    return np.asarray(data)


def _from_narwhals(data: Any) -> pd.DataFrame | pd.Series:
    """Convert column by column, since Polars' own `to_pandas` needs PyArrow."""
    import narwhals as nw

    if not isinstance(data, nw.Series):
        frame = data.collect() if isinstance(data, nw.LazyFrame) else data
        return pd.DataFrame({name: _from_narwhals(frame[name]) for name in frame.columns})
    if data.implementation.is_pyarrow():
        # This keeps the order of a dictionary's levels.
        return data.to_native().to_pandas().rename(data.name or None)
    values = pd.Series(data.to_numpy(), name=data.name or None)
    if isinstance(data.dtype, nw.Enum):
        return values.astype(pd.CategoricalDtype(list(data.dtype.categories), ordered=True))
    return values.astype("category") if isinstance(data.dtype, nw.Categorical) else values
