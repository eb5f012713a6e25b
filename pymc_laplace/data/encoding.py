"""Learn how a table's columns become numeric matrices, and repeat it on any rows."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_laplace.data import columns as read
from pymc_laplace.data.containers import Matrix, Predictors, as_predictors, column_names
from pymc_laplace.data.expression import Expression
from pymc_laplace.data.formula import Formula, GroupTerm
from pymc_laplace.data.smooth import Smooth, learn_smooth
from pymc_laplace.data.table import require_columns
from pymc_laplace.data.terms import Columns, Product, encode_products, learn_products, main_effects

# More dummies than the largest dense fit has parameters are refused before they are allocated.
MAX_LEVELS = 10_000


@dataclass(frozen=True)
class Slopes:
    """The columns whose effects vary by one grouping factor, if not the intercept alone."""

    group: str
    intercept: bool
    products: tuple[Product, ...]
    blocks: tuple[tuple[int, ...], ...]  # the positions in `names` that are correlated

    @property
    def names(self) -> list[str]:
        """The names of the columns, the intercept first."""
        return ["Intercept"] * self.intercept + [n for p in self.products for n in p.names]

    def matrix(self, data: Columns, rows: int) -> np.ndarray:
        """Return the columns at these rows."""
        ones = np.ones((rows, int(self.intercept)))
        return np.hstack([ones, encode_products(self.products, data, rows)])


@dataclass(frozen=True)
class Encoding:
    """The map from the user's columns to the model's matrix, which has no intercept column.

    The matrix has the features, which `beta` multiplies, and then the columns of the `extras`.
    """

    columns: tuple[str, ...]  # the user's columns that it reads
    levels: dict[str, pd.Index]  # the levels of those that are categorical
    named: bool  # whether it was learnt from a frame, so that new frames match by name
    products: tuple[Product, ...] | None = None  # None if each column is a feature as it stands
    smooths: tuple[Smooth, ...] = ()
    slopes: tuple[Slopes, ...] = ()
    dropped: tuple[int, ...] = ()
    # Numbers with levels, from C(column); the formula may also use them as numbers.
    numeric_levels: tuple[str, ...] = ()
    is_formula: bool = False

    @cached_property
    def expanded(self) -> tuple[str, ...]:
        """The names of the features, before any is dropped."""
        if self.products is None:
            return self.columns
        return tuple(name for product in self.products for name in product.names)

    @cached_property
    def kept(self) -> list[int]:
        """The positions of the features among the expanded columns."""
        return np.delete(np.arange(len(self.expanded)), list(self.dropped)).tolist()

    @cached_property
    def features(self) -> list[str]:
        """The names of the features."""
        return [self.expanded[i] for i in self.kept]

    @cached_property
    def terms(self) -> list[str]:
        """The term that each feature belongs to."""
        if self.products is None:
            return self.features
        every = [product.term for product in self.products for _ in product.names]
        return [every[i] for i in self.kept]

    @property
    def extras(self) -> tuple[Smooth | Slopes, ...]:
        """What follows the features in the matrix."""
        return (*self.smooths, *self.slopes)

    @cached_property
    def names(self) -> list[str]:
        """The names of all the matrix's columns."""
        return self.features + [name for extra in self.extras for name in extra.names]

    @property
    def expressions(self) -> list[Expression]:
        """Every factor of every term."""
        products = [*(self.products or ()), *(p for s in self.slopes for p in s.products)]
        return [part.expression for product in products for part in product.parts]

    @cached_property
    def is_additive(self) -> bool:
        """Whether every term is one column as it stands, or that column's levels."""
        singles = all(len(p.parts) == 1 and p.scale == 1 for p in self.products or ())
        bare = all(e.is_column or e.categorical_column is not None for e in self.expressions)
        # A column that is in two terms, as in `x + C(x)`, is not.
        once = len(self.expressions) <= len(self.columns)
        return singles and bare and once and not self.extras

    def features_of(self, column: str) -> list[int]:
        """Return the positions of the features that read a column."""
        if self.products is None:
            return [i for i, name in enumerate(self.features) if name == column]
        reads = [
            any(column in part.expression.columns for part in product.parts)
            for product in self.products
            for _ in product.names
        ]
        return [i for i, expanded in enumerate(self.kept) if reads[expanded]]

    def span(self, extra: Smooth | Slopes) -> slice:
        """Return the matrix's columns that belong to one of the extras."""
        number = [other is extra for other in self.extras].index(True)
        start = len(self.features) + sum(len(other.names) for other in self.extras[:number])
        return slice(start, start + len(extra.names))

    def without(self, positions: np.ndarray) -> "Encoding":
        """Leave out the features at these positions."""
        return replace(self, dropped=(*self.dropped, *np.array(self.kept)[positions].tolist()))

    def only(self, groups: Collection[str]) -> "Encoding":
        """Leave out the slopes that vary by other factors, and the columns that only they read."""
        if not self.slopes:
            return self
        plain = replace(self, slopes=tuple(s for s in self.slopes if s.group in groups))
        used = {name for expression in plain.expressions for name in expression.columns}
        return replace(plain, columns=tuple(name for name in self.columns if name in used))

    def encode(self, X: Any) -> Matrix:
        """Return the float64 matrix of new or training rows; an array is copied only if it must be.

        The values of an array are not checked here, as that would cost a pass over it.
        """
        X = self.align(as_predictors(X))
        if not isinstance(X, pd.DataFrame):
            matrix = X.astype(np.float64, copy=False)
        elif len(X) == 0:
            return np.empty((0, len(self.names)))
        elif self.products is None and all(_is_plain_number(dtype) for dtype in X.dtypes):
            matrix = X.to_numpy(dtype=np.float64)
        elif self.products is None:
            matrix = np.array([read.to_numbers(X[name], f"Column {name!r}") for name in X]).T
        else:
            data = _clean(X, self.levels, self.numeric_levels)
            matrix = encode_products(self.products, data, len(X))
        matrix = select_columns(matrix, self.kept) if self.dropped else matrix
        if self.extras:
            matrix = np.hstack([matrix, *(extra.matrix(data, len(X)) for extra in self.extras)])
        return matrix

    def align(self, X: Predictors) -> Predictors:
        """Select and order the training columns: by name in a frame, by position in a matrix."""
        names = list(self.columns)
        if isinstance(X, pd.DataFrame) and (self.named or set(names) <= set(X.columns)):
            require_columns(list(X.columns), names, "the model was built with")
            return X if list(X.columns) == names else X[names]
        if self.is_formula:
            raise ValueError(f"A formula needs a data frame with columns {read.examples(names)}.")
        if X.shape[1] != len(names):
            raise ValueError(
                f"X has {X.shape[1]} columns, but the model was built with {len(names)}: "
                f"{read.examples(names)}. A single row must have shape (1, {len(names)})."
            )
        if isinstance(X, pd.DataFrame):
            return X.set_axis(names, axis=1)
        if self.products is not None and sparse.issparse(X):
            raise ValueError("The model has categorical columns, so X cannot be sparse.")
        return X if self.products is None else pd.DataFrame(X, columns=names)

    def require_partitionable(self) -> None:
        """Refuse terms that would have to be learnt from all the rows at once."""
        products = [*(self.products or ()), *(p for s in self.slopes for p in s.products)]
        learnt = [smooth.term for smooth in self.smooths]
        for part in (part for product in products for part in product.parts):
            factor = part.expression
            is_computed = not factor.is_column and factor.categorical_column is None
            if factor.state or (part.levels is not None and is_computed):
                learnt.append(factor.text)
        if learnt:
            raise ValueError(
                f"The term {learnt[0]} is learnt from all the rows at once, which Dask data do not "
                "allow. Add it to the frame as a column; the default prior needs no scaling."
            )


def learn_encoding(
    X: Predictors, columns: list[str], formula: Formula | None, intercept: bool, rows: int
) -> Encoding:
    """Learn the encoding from X, which may be an extract with every level of `rows` rows."""
    if not isinstance(X, pd.DataFrame):
        return Encoding(tuple(column_names(X)), {}, named=False)
    declared = formula.categorical_columns if formula else set()
    levels, dtypes = {}, dict(zip(X.columns, X.dtypes, strict=True))
    for name in columns:
        what = f"Column {name!r}"
        if name in declared:
            levels[name] = read.find_levels(X[name], what)
        elif not _is_plain_number(dtypes[name]) and read.is_discrete(X[name]):
            levels[name] = read.find_predictor_levels(X[name], what, rows)
        if len(levels.get(name, ())) > MAX_LEVELS:
            raise ValueError(
                f"{what} has more than {MAX_LEVELS} levels, too many for a dummy each. "
                "Drop it, or pass it as groups=."
            )
    if formula is None:
        products = main_effects(columns, levels, intercept) if levels else None
        return Encoding(tuple(columns), levels, True, products)

    numeric = tuple(name for name in levels if not read.is_discrete(X[name]))
    data = _clean(X[columns], levels, numeric)
    products = learn_products(formula.terms, data)
    smooths = tuple(learn_smooth(expression, knots, data) for expression, knots in formula.smooths)
    if len({smooth.term for smooth in smooths}) < len(smooths):
        raise ValueError("The formula has two smooths of the same column. Keep one.")
    by_group: dict[str, list[GroupTerm]] = {}
    for term in formula.groups:
        by_group.setdefault(term.name, []).append(term)
    slopes = (_learn_slopes(name, terms, data) for name, terms in by_group.items())
    varying = tuple(found for found in slopes if found.products)
    return Encoding(tuple(columns), levels, True, products, smooths, varying, (), numeric, True)


def select_columns(matrix: Matrix, kept: list[int]) -> Matrix:
    """Select columns, as a view where they are adjacent."""
    if kept and kept[-1] - kept[0] + 1 == len(kept):
        return matrix[:, kept[0] : kept[-1] + 1]
    return matrix[:, kept]


def _learn_slopes(group: str, terms: list[GroupTerm], data: Columns) -> Slopes:
    """Merge one factor's terms, such as `(1 | g) + (0 + x | g)`, which stay uncorrelated."""
    products: list[Product] = []
    names: list[str] = []
    blocks: list[tuple[int, ...]] = []
    for term in sorted(terms, key=lambda term: not term.terms.intercept):
        found = learn_products(term.terms, data) if term.terms.products else ()
        own = ["Intercept"] * term.terms.intercept + [n for p in found for n in p.names]
        if repeated := set(own) & set(names):
            raise ValueError(
                f"{read.examples(repeated)} varies by {group!r} in two terms. Keep one; "
                f"(0 + x | {group}) is a slope without an intercept."
            )
        positions = range(len(names), len(names) + len(own))
        blocks += [tuple(positions)] if term.correlated else [(i,) for i in positions]
        products += found
        names += own
    intercept = any(term.terms.intercept for term in terms)
    return Slopes(group, intercept, tuple(products), tuple(blocks))


def _clean(frame: pd.DataFrame, levels: dict[str, pd.Index], numeric: tuple[str, ...]) -> Columns:
    """Give terms only checked columns, as plain numbers or with the training levels."""
    cleaned = {}
    for name, column in frame.items():
        values: Any
        if name not in levels:
            values = read.to_numbers(column, f"Column {name!r}")
        elif name in numeric:
            values = levels[name].to_numpy()[_known_codes(column, levels[name])]
        else:
            codes = _known_codes(column, levels[name])
            values = pd.Categorical.from_codes(codes, levels[name], validate=False)
        cleaned[name] = pd.Series(values, copy=False)
    return cleaned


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
