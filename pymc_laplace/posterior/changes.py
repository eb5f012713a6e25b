"""Rows of predictors with one column changed: the "what if" behind effects and plots."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_laplace.data.columns import examples, to_numbers
from pymc_laplace.data.containers import Predictors
from pymc_laplace.data.encoding import Encoding
from pymc_laplace.data.moments import require_finite_matrix
from pymc_laplace.data.table import Table, read_table
from pymc_laplace.models.blueprint import Blueprint
from pymc_laplace.models.design import encode_numbers
from pymc_laplace.posterior.predict import prediction_request

type Columns = Sequence[str] | Mapping[str, tuple[Any, Any] | None] | None

# A central difference's step, relative to the column's scale. Its error is about the square.
_STEP = 1e-4


@dataclass(frozen=True)
class Change:
    """A column going from one value to another or, with no `ends`, rising by a very little."""

    column: str
    ends: tuple[Any, Any] | None = None
    bounds: tuple[float, float] = (-np.inf, np.inf)
    scale: float = 1.0

    @property
    def label(self) -> str:
        """How a table names it."""
        return "per unit" if self.ends is None else f"{self.ends[1]} vs {self.ends[0]}"

    def encode(self, X: Predictors, encoding: Encoding) -> tuple[Any, Any, np.ndarray]:
        """Return the encoded rows before and after, and what to divide a row's difference by."""
        size = np.ones(X.shape[0])
        if self.ends is None:
            x = column_values(X, encoding, self.column)
            # Shorter near zero, and never past the bounds, where logs and splines are undefined.
            step = _STEP * np.clip(np.abs(x), 1e-6 * self.scale, self.scale)
            before = np.maximum(x - step, np.minimum(self.bounds[0], x))
            after = np.minimum(x + step, np.maximum(self.bounds[1], x))
            size = after - before
        else:
            before, after = (pd.Series([end]).repeat(len(size)).to_numpy() for end in self.ends)
        matrices = [
            encoding.encode(with_column(X, encoding, self.column, v)) for v in (before, after)
        ]
        if self.ends is not None:
            for matrix in matrices:
                require_finite_matrix(matrix, encoding.names, pd.RangeIndex(len(size)))
        return matrices[0], matrices[1], size


def read_rows(
    blueprint: Blueprint,
    X: Any = None,
    groups: Any = None,
    offset: Any = None,
    group_effects: bool = True,
) -> tuple[Table, np.ndarray]:
    """Return new rows, or else the training rows, and the share of the data in each."""
    if X is None:
        request = blueprint.training
    else:
        request = prediction_request(blueprint, X, groups, offset, group_effects)
    blueprint = blueprint if group_effects else blueprint.without_groups()
    if request.is_lazy:
        raise ValueError(
            "This needs rows in memory, not in Dask. Pass a sample of them, such as "
            "X=frame.sample(frac=0.01).compute()."
        )
    if X is None and (groups is not None or offset is not None):
        raise ValueError("groups= and offset= describe the rows of X=. Pass that too.")
    table = read_table(request)
    if not len(table):
        raise ValueError("X has no rows. Pass some, or leave it out to use the training rows.")
    table = replace(table, X=blueprint.encoding.align(table.X))
    if X is not None:
        encoding = blueprint.encoding
        require_finite_matrix(encoding.encode(table.X), encoding.names, table.index)
    numbers = encode_numbers(table)
    counts = np.ones(len(table)) * numbers.get("weights", 1) * numbers.get("trials", 1)
    return table, counts / counts.sum()


def require_predictors(encoding: Encoding, names: Any) -> None:
    """Refuse a name that is not one of the model's columns."""
    if unknown := [name for name in names if name not in encoding.columns]:
        raise ValueError(
            f"{examples(unknown)} is not a predictor. Name columns of the data, not terms: "
            f"{examples(encoding.columns, 12)}."
        )


def column_values(X: Predictors, encoding: Encoding, name: str) -> np.ndarray:
    """Return a numeric column of aligned rows."""
    if isinstance(X, pd.DataFrame):
        return to_numbers(X[name], f"Column {name!r}")
    column: Any = X[:, [encoding.columns.index(name)]]
    return (column.toarray() if sparse.issparse(X) else column)[:, 0].astype(np.float64)


def with_column(X: Predictors, encoding: Encoding, name: str, values: np.ndarray) -> Predictors:
    """Return a copy of aligned rows with other values in one column."""
    if isinstance(X, pd.DataFrame):
        X = X.copy(deep=False)
        X[name] = values
        return X
    position = encoding.columns.index(name)
    if sparse.issparse(X):
        column = sparse.csr_matrix(values[:, None].astype(np.float64))
        return sparse.hstack([X[:, :position], column, X[:, position + 1 :]], format="csr")
    X = X.astype(np.float64)
    X[:, position] = values
    return X


def find_changes(blueprint: Blueprint, table: Table, columns: Columns) -> list[Change]:
    """Return the changes asked for, with each column's natural ones where none is given."""
    encoding = blueprint.encoding
    if not isinstance(columns, Mapping):
        names = encoding.columns if columns is None else columns
        columns = dict.fromkeys([names] if isinstance(names, str) else names)
    require_predictors(encoding, columns)
    # A column's kind and range are the training data's, however few the new rows are.
    training = blueprint.snapshot.request if blueprint.snapshot else None
    known = table.X if training is None or training.is_lazy else encoding.align(training.X)
    changes: list[Change] = []
    for name, ends in columns.items():
        if ends is None:
            changes += _natural_changes(known, encoding, name)
        elif isinstance(ends, tuple | list) and len(ends) == 2:
            changes.append(Change(name, (ends[0], ends[1])))
        else:
            raise ValueError(f"columns gives {ends!r} for {name!r}. Give two values: (from, to).")
    if not changes:
        raise ValueError("There is no predictor that varies, so there is no effect to report.")
    return changes


def _natural_changes(X: Predictors, encoding: Encoding, name: str) -> Iterator[Change]:
    if name in encoding.levels:
        first, *others = encoding.levels[name].tolist()
        yield from (Change(name, (first, level)) for level in others)
        return
    x = column_values(X, encoding, name)
    if (x == 1).all() and name not in encoding.features:
        return  # a column of ones, which the intercept replaced
    if ((x == 0) | (x == 1)).all():
        yield Change(name, (0, 1))
    elif x.min() == x.max():
        yield Change(name, scale=abs(x[0]))
    else:
        change = Change(name, None, (x.min(), x.max()), x.std())
        if any(name in f.columns and not f.is_column for f in encoding.expressions):
            _refuse_jumps(X, encoding, change)
        yield change


def _refuse_jumps(X: Predictors, encoding: Encoding, change: Change) -> None:
    """Refuse a derivative through a step function, which is infinite or says nothing."""
    before, after, _ = change.encode(X, encoding)
    moved, extent = np.abs(after - before).max(axis=0), np.abs(before - before[0]).max(axis=0)
    # A smooth term moves by about the step's share of its range.
    if not moved.any() or ((moved > 0.1 * extent) & (extent > 0)).any():
        raise ValueError(
            f"A term of the formula jumps, so {change.column!r} has no effect per unit. Compare "
            f"two values: columns={{{change.column!r}: (from, to)}}."
        )
