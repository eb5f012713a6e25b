"""Gather a builder's arguments into one table of aligned rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pymc_laplace.data.columns import as_label, examples, find_levels
from pymc_laplace.data.containers import (
    Predictors,
    as_column,
    as_predictors,
    library,
    row_index,
    take_rows,
)
from pymc_laplace.data.expression import Expression
from pymc_laplace.data.functions import Categories


class Combination:
    """The grouping factor `a:b`, which has a level for each pair of values that occurs."""

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = tuple(columns)

    def evaluate(self, frame: pd.DataFrame) -> pd.Series:
        """Return labels such as "north:3"."""
        # For its refusal of missing and misspelt labels.
        for name in self.columns:
            find_levels(frame[name], f"Group {name!r}")
        codes, pairs = pd.MultiIndex.from_frame(frame[list(self.columns)]).factorize()
        labels = [":".join(map(self._text, pair)) for pair in pairs]
        return pd.Series(pd.Categorical(labels)[codes], index=frame.index)

    @staticmethod
    def _text(value: Any) -> str:
        label = as_label(value)
        # 3.0 is the level 3, and a colon in a label must not pass for the separator.
        text = str(int(label) if isinstance(label, float) and label.is_integer() else label)
        return text.replace("\\", "\\\\").replace(":", "\\:")


def is_reference(source: Any) -> bool:
    """Tell a row argument that any table can supply from the values of particular rows."""
    return np.isscalar(source) or isinstance(source, Expression | Combination)


@dataclass(frozen=True)
class Request:
    """Where the data are. A row argument is a column name, a number, an expression or values."""

    X: Any
    arguments: dict[str, Any]  # any of "y", "trials", "weights" and "offset"
    groups: dict[str, Any]

    @property
    def is_lazy(self) -> bool:
        """Whether X is a Dask collection."""
        return library(self.X) == "dask"

    def without_values(self) -> "Request":
        """Keep the row arguments that are names or numbers, and only the keys of the others."""
        arguments, groups = (
            {name: source if is_reference(source) else None for name, source in sources.items()}
            for sources in (self.arguments, self.groups)
        )
        return Request(None, arguments, groups)

    @property
    def named_columns(self) -> list[str]:
        """The columns of X that the row arguments refer to."""
        sources = [*self.arguments.values(), *self.groups.values()]
        computed = [s.columns for s in sources if isinstance(s, Expression | Combination)]
        return [s for s in sources if isinstance(s, str)] + [n for c in computed for n in c]


@dataclass(frozen=True)
class Table:
    """The user's data before encoding, with every row argument as a Series."""

    X: Predictors
    arguments: dict[str, pd.Series]
    groups: dict[str, pd.Series]

    def __len__(self) -> int:
        return self.X.shape[0]

    @property
    def index(self) -> pd.Index:
        """The labels by which messages name rows."""
        return row_index(self.X)

    def take(self, rows: slice | np.ndarray) -> "Table":
        """Select rows by position."""
        return replace(
            self,
            X=take_rows(self.X, rows),
            arguments={name: column.iloc[rows] for name, column in self.arguments.items()},
            groups={name: column.iloc[rows] for name, column in self.groups.items()},
        )


def make_request(X: Any, groups: Any = None, **arguments: Any) -> Request:
    """Standardise X, unless it is lazy, and leave out the arguments that were not given."""
    X = X if library(X) == "dask" else as_predictors(X)
    given = {name: source for name, source in arguments.items() if source is not None}
    return Request(X, given, _name_groups(groups, X))


def read_table(request: Request) -> Table:
    """Look up the row arguments of an in-memory request and check that they line up."""
    X = as_predictors(request.X)
    arguments = {name: _read(X, source, name) for name, source in request.arguments.items()}
    groups = {name: _read(X, source, "groups") for name, source in request.groups.items()}
    return Table(X, arguments, groups)


def require_columns(available: Sequence[str], needed: Sequence[str], purpose: str) -> None:
    """Refuse a frame that lacks a column."""
    present = set(available)
    if missing := [name for name in dict.fromkeys(needed) if name not in present]:
        raise ValueError(
            f"The data have no column {examples(missing)}, which {purpose}. "
            f"Their columns are {examples(available, 12)}."
        )


def is_reordered(X: Any, values: Any) -> bool:
    """Tell whether a pandas frame and values for its rows have one index in different orders."""
    if not (isinstance(X, pd.DataFrame) and isinstance(values, pd.Series | pd.DataFrame)):
        return False
    return not values.index.equals(X.index) and bool(values.index.isin(X.index).all())


def _read(X: Predictors, source: Any, what: str) -> pd.Series:
    if isinstance(source, str):
        if not isinstance(X, pd.DataFrame):
            raise ValueError(
                f"{what}={source!r} names a column, but X is not a data frame. Pass the values."
            )
        require_columns(list(X.columns), [source], f"{what}= names")
        return X[source]
    index = row_index(X)
    if isinstance(source, Expression | Combination):
        return _compute(X, source, what)
    if np.isscalar(source):
        return pd.Series(source, index=index)
    column = as_column(source, what)
    if len(column) != len(index):
        raise ValueError(
            f"X has {len(index)} rows but {what} has {len(column)} values: the lengths must agree."
        )
    # Either reading could be meant, as when only one of the two had its index reset.
    if is_reordered(X, source):
        raise ValueError(
            f"X and {what} have the same index in a different order. Pass {what}.loc[X.index] to "
            f"match rows by label, or {what}.to_numpy() to match them by position."
        )
    return column.set_axis(index)


def _compute(X: Predictors, source: Expression | Combination, what: str) -> pd.Series:
    available = list(X.columns) if isinstance(X, pd.DataFrame) else []
    require_columns(available, source.columns, f"the formula's {what} needs")
    assert isinstance(X, pd.DataFrame)
    values = source.evaluate(X)
    if not isinstance(source, Expression):
        return values
    values = values.data if isinstance(values, Categories) else values
    if np.shape(values) not in ((), (len(X),)):
        raise ValueError(f"{source} must give one value for each row.")
    column = pd.Series(getattr(values, "array", values), index=X.index)
    # A comparison with a missing value is False, which would pass for a label.
    column = column.astype(np.int64) if column.dtype == bool else column
    return column.where(X[list(source.columns)].notna().all(axis=1))


def _name_groups(groups: Any, X: Any) -> dict[str, Any]:
    """Return the source of each grouping factor by its name."""
    if groups is None:
        return {}
    if isinstance(groups, str | int):
        return {str(groups): str(groups)}
    if isinstance(groups, Mapping):
        return {str(name): source for name, source in groups.items()}
    if hasattr(groups, "columns"):
        return {str(name): groups[name] for name in groups.columns}
    if isinstance(groups, list | tuple):
        if not any(np.isscalar(item) for item in groups):
            return {_own_name(item, f"group{i}"): item for i, item in enumerate(groups)}
        if hasattr(X, "columns") and _lists_columns(groups, X):
            return {str(name): str(name) for name in groups}
    if getattr(groups, "ndim", 1) == 2 and groups.shape[1] > 1:
        return {f"group{i}": groups[:, i] for i in range(groups.shape[1])}
    return {_own_name(groups, "group"): groups}


def _lists_columns(items: Sequence, X: Any) -> bool:
    """Tell a list of column names, even misspelt ones, from one label per row."""
    if not len(set(items)) == len(items) <= X.shape[1]:
        return False
    is_row_count = library(X) != "dask" and len(items) == len(X)
    return not is_row_count or all(isinstance(item, str) and item in X.columns for item in items)


def _own_name(values: Any, default: str) -> str:
    # A Dask array's name is a hash.
    name = None if hasattr(values, "chunks") else getattr(values, "name", None)
    return default if name in (None, "") else str(name)
