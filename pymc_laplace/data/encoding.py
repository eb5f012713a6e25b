"""Learn how a table's columns become a numeric matrix, and repeat it on any rows."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_laplace.data import columns as read
from pymc_laplace.data.containers import (
    Matrix,
    Predictors,
    as_predictors,
    column_names,
)
from pymc_laplace.data.formula import (
    Formula,
    categorical_column,
    materialize,
    refusing_unseen_levels,
)
from pymc_laplace.data.table import require_columns

# More dummies than the largest dense fit has parameters are refused before they are allocated.
MAX_LEVELS = 10_000


@dataclass(frozen=True)
class Encoding:
    """The map from the user's columns to the model's matrix, which has no intercept column."""

    columns: tuple[str, ...]  # the user's columns that it reads
    levels: dict[str, pd.Index]  # the levels of those that are categorical
    expanded: tuple[str, ...]  # the columns that it makes, before any is dropped
    named: bool  # whether it was learnt from a frame, so that new frames match by name
    full_rank: str | None = None  # the categorical that keeps its first level, if any
    formula_spec: Any = None
    dropped: frozenset[int] = frozenset()
    # Numbers with levels, from C(column); the formula may also use them as numbers.
    numeric_levels: set[str] = field(default_factory=set)

    @cached_property
    def features(self) -> list[str]:
        """The names of the matrix's columns."""
        return [name for i, name in enumerate(self.expanded) if i not in self.dropped]

    @property
    def categorical_factors(self) -> dict[str, list]:
        """The levels of each categorical factor, by the name that its features start with."""
        if self.formula_spec is None:
            return {name: levels.tolist() for name, levels in self.levels.items()}
        contrasts = self.formula_spec.factor_contrasts
        return {factor.expr: list(state.levels) for factor, state in contrasts.items()}

    def without(self, positions: np.ndarray) -> "Encoding":
        """Leave out the features at these positions."""
        return replace(self, dropped=self.dropped | set(np.array(self.kept)[positions].tolist()))

    def encode(self, X: Any) -> Matrix:
        """Return the float64 matrix of new or training rows; an array is copied only if it must be.

        The values of an array are not checked here, as that would cost a pass over it.
        """
        X = self.align(as_predictors(X))
        if not isinstance(X, pd.DataFrame):
            matrix = X.astype(np.float64, copy=False)
        elif len(X) == 0:
            matrix = np.empty((0, len(self.expanded)))
        elif self.formula_spec is not None:
            matrix = self._apply_formula(X)
        elif not self.levels and all(_is_plain_number(dtype) for dtype in X.dtypes):
            matrix = X.to_numpy(dtype=np.float64)
        else:
            matrix = self._expand(X)
        return select_columns(matrix, self.kept) if self.dropped else matrix

    def align(self, X: Predictors) -> Predictors:
        """Select and order the training columns: by name in a frame, by position in a matrix."""
        names = list(self.columns)
        if isinstance(X, pd.DataFrame) and (self.named or set(names) <= set(X.columns)):
            require_columns(list(X.columns), names, "the model was built with")
            return X if list(X.columns) == names else X[names]
        if self.formula_spec is not None:
            raise ValueError(f"A formula needs a data frame with columns {read.examples(names)}.")
        if X.shape[1] != len(names):
            raise ValueError(
                f"X has {X.shape[1]} columns, but the model was built with {len(names)}: "
                f"{read.examples(names)}. A single row must have shape (1, {len(names)})."
            )
        if isinstance(X, pd.DataFrame):
            return X.set_axis(names, axis=1)
        if self.levels and sparse.issparse(X):
            raise ValueError("The model has categorical columns, so X cannot be sparse.")
        return pd.DataFrame(X, columns=names) if self.levels else X

    def require_partitionable(self) -> None:
        """Refuse a formula whose terms would have to be learnt from all the rows at once."""
        if self.formula_spec is None:
            return
        if learnt := [*self.formula_spec.transform_state, *self._computed_categoricals]:
            raise ValueError(
                f"The term {learnt[0]} is learnt from all the rows at once, which Dask data do not "
                "allow. Add it to the frame as a column; the default prior needs no scaling."
            )

    @cached_property
    def kept(self) -> list[int]:
        """The positions of the features among the expanded columns."""
        return [i for i in range(len(self.expanded)) if i not in self.dropped]

    @cached_property
    def _computed_categoricals(self) -> list[str]:
        """The formula's categorical factors that are expressions rather than columns."""
        return [
            factor.expr
            for factor in self.formula_spec.factor_contrasts
            if factor.expr not in self.levels and categorical_column(factor) not in self.levels
        ]

    def _expand(self, frame: pd.DataFrame) -> np.ndarray:
        matrix = np.zeros((len(frame), len(self.expanded)))
        start = 0
        for name in self.columns:
            if name in self.levels:
                skipped = int(name != self.full_rank)
                codes = _known_codes(frame[name], self.levels[name]) - skipped
                rows = np.flatnonzero(codes >= 0)
                matrix[rows, start + codes[rows]] = 1
                start += len(self.levels[name]) - skipped
            else:
                matrix[:, start] = read.to_numbers(frame[name], f"Column {name!r}")
                start += 1
        return matrix

    def _apply_formula(self, frame: pd.DataFrame) -> np.ndarray:
        frame = _clean(frame, self.levels, self.numeric_levels)
        with refusing_unseen_levels(self._computed_categoricals):
            matrix = materialize(self.formula_spec, frame)
        return np.asarray(matrix, dtype=np.float64)


def learn_encoding(
    X: Predictors, columns: list[str], formula: Formula | None, intercept: bool, rows: int
) -> Encoding:
    """Learn the encoding from X, which may be an extract with every level of `rows` rows."""
    if not isinstance(X, pd.DataFrame):
        names = tuple(column_names(X))
        return Encoding(names, {}, names, named=False)
    declared = formula.categorical_columns if formula else set()
    levels = {}
    for name, dtype in X.dtypes[columns].items():
        what = f"Column {name!r}"
        if name in declared:
            levels[name] = read.find_levels(X[name], what)
        elif not _is_plain_number(dtype) and is_discrete(X[name]):
            levels[name] = read.find_predictor_levels(X[name], what, rows)
        if len(levels.get(name, ())) > MAX_LEVELS:
            raise ValueError(
                f"{what} has more than {MAX_LEVELS} levels, too many for a dummy each. "
                "Drop it, or pass it as groups=."
            )
    if formula:
        return _learn_formula(X[columns], levels, formula)

    # Without an intercept, the first categorical stands in for it, as in a formula.
    full_rank = None if intercept else next(iter(levels), None)
    expanded = []
    for name in columns:
        if name not in levels:
            expanded.append(name)
        elif name == full_rank:
            expanded += [f"{name}[{level}]" for level in levels[name]]
        else:
            expanded += [f"{name}[T.{level}]" for level in levels[name][1:]]
    return Encoding(tuple(columns), levels, tuple(expanded), named=True, full_rank=full_rank)


def is_discrete(column: pd.Series) -> bool:
    """Tell whether a column will be read as levels rather than as numbers."""
    return read.is_categorical(column) or not read.is_numeric(column)


def select_columns(matrix: Matrix, kept: list[int]) -> Matrix:
    """Select columns, as a view where they are adjacent."""
    if kept and kept[-1] - kept[0] + 1 == len(kept):
        return matrix[:, kept[0] : kept[-1] + 1]
    return matrix[:, kept]


def _learn_formula(frame: pd.DataFrame, levels: dict[str, pd.Index], formula: Formula) -> Encoding:
    numeric = {name for name in levels if not is_discrete(frame[name])}
    matrix = materialize(formula.terms, _clean(frame, levels, numeric))
    spec = matrix.model_spec
    names = tuple(spec.column_names)
    dropped = frozenset([names.index("Intercept")] if formula.intercept else [])
    encoding = Encoding(tuple(frame.columns), levels, names, True, None, spec, dropped, numeric)
    if formula.computes:
        # Otherwise a new row's prediction would depend on the rows that came with it.
        ends = [0, len(frame) - 1]
        alone = np.vstack([encoding._apply_formula(frame.iloc[[row]]) for row in ends])
        among = np.asarray(matrix, dtype=np.float64)[ends]
        same = np.isclose(alone, among, rtol=1e-9, atol=1e-12, equal_nan=True).all(axis=0)
        if not same.all():
            raise ValueError(
                f"The term {names[same.argmin()]} depends on other rows, so it cannot be repeated "
                "on new data. Use center(), scale() or bs(), or add it to the frame as a column."
            )
    return encoding


def _clean(frame: pd.DataFrame, levels: dict[str, pd.Index], numeric: set[str]) -> pd.DataFrame:
    """Give formulaic only checked columns, as plain numbers or with the training levels."""
    cleaned: dict[str, Any] = {}
    for name, column in frame.items():
        if name not in levels:
            cleaned[name] = read.to_numbers(column, f"Column {name!r}")
            continue
        codes = _known_codes(column, levels[name])
        if name in numeric:
            cleaned[name] = levels[name].to_numpy()[codes]
        else:
            cleaned[name] = pd.Categorical.from_codes(codes, categories=levels[name])
    return pd.DataFrame(cleaned, index=pd.RangeIndex(len(frame)))


def _known_codes(column: pd.Series, levels: pd.Index) -> np.ndarray:
    what = f"Column {column.name!r}"
    codes = read.to_codes(column, levels, what)
    if (unseen := codes < 0).any():
        problem = f"{what} has the unseen level {read.examples(column[unseen].unique())}"
        remedy = f"The model was built with {read.examples(levels, 12)}."
        read.refuse_rows(unseen, column.index, problem, remedy)
    return codes


def _is_plain_number(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"
