"""Terms as plain data: products of numeric columns and coded levels.

formulaic decides, once, which factors lose a level and what the columns are called. New rows are
encoded from that record alone.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from pymc_laplace.data import columns as read
from pymc_laplace.data.expression import Expression
from pymc_laplace.data.formula import Terms
from pymc_laplace.data.functions import Categories

type Columns = Mapping[str, pd.Series]

# The rows at which a term is tried alone, besides those where it or its columns are extreme.
_PROBES = 12


@dataclass(frozen=True)
class Part:
    """A factor, coded as it is in one product."""

    expression: Expression
    size: int = 1  # its levels, or its columns if it is numeric
    levels: pd.Index | None = None
    reference: int | None = None  # the level or column that is left out
    contrasts: np.ndarray | None = None  # (level, column), if its columns are not indicators

    @property
    def width(self) -> int:
        """The number of its columns."""
        if self.contrasts is not None:
            return self.contrasts.shape[1]
        return self.size - (self.reference is not None)

    @property
    def is_contrast(self) -> bool:
        """Whether its columns are differences between levels."""
        return self.levels is not None and self.width < self.size

    def matrix(self, value: Any) -> np.ndarray:
        """Code the factor's value, with a row for each of its columns."""
        kept = np.delete(np.arange(self.size), [] if self.reference is None else self.reference)
        if self.levels is None:
            numbers = _numeric_columns(value, self.expression)[1]
            return numbers if self.reference is None else numbers[kept]
        codes = self._codes(pd.Series(value.data if isinstance(value, Categories) else value))
        return codes == kept[:, None] if self.contrasts is None else self.contrasts.T[:, codes]

    def _codes(self, values: pd.Series) -> np.ndarray:
        assert self.levels is not None
        if read.is_categorical(values) and values.cat.categories.equals(self.levels):
            codes = values.array.codes
        else:
            codes = read.to_codes(values, self.levels, self.expression.text)
        if (codes < 0).any():
            raise ValueError(
                f"{self.expression} has a level that the model was not built with: "
                f"{read.examples(values[codes < 0].unique())}. Drop those rows, or list every "
                "level with C(..., levels=[...])."
            )
        return codes


@dataclass(frozen=True)
class Product:
    """Every product of one column from each part; the first part's column changes fastest."""

    term: str
    parts: tuple[Part, ...]
    names: tuple[str, ...]
    scale: float = 1.0


def encode_products(products: tuple[Product, ...], data: Columns, rows: int) -> np.ndarray:
    """Return the columns of these products, side by side."""
    out = np.empty((sum(len(product.names) for product in products), rows))
    values: dict[tuple, Any] = {}
    start = 0
    for product in products:
        block = None
        for part in product.parts:
            if (key := (part.expression.text, part.expression.columns)) not in values:
                values[key] = part.expression.evaluate(data)
            coded = part.matrix(values[key])
            with np.errstate(invalid="ignore", over="ignore"):
                block = coded if block is None else (coded[:, None] * block).reshape(-1, rows)
        assert block is not None
        out[start : start + len(block)] = block if product.scale == 1 else product.scale * block
        start += len(block)
    return out.T


def main_effects(
    columns: list[str], levels: Mapping[str, pd.Index], intercept: bool
) -> tuple[Product, ...]:
    """Return a term for each column. Without an intercept, the first categorical stands in."""
    full_rank = None if intercept else next(iter(levels), None)
    products = []
    for name in columns:
        part, names = Part(Expression.column(name)), [name]
        if (found := levels.get(name)) is not None:
            part = Part(part.expression, len(found), found, None if name == full_rank else 0)
            names = [f"{name}[{level}]" for level in found]
            if name != full_rank:
                names = [f"{name}[T.{level}]" for level in found[1:]]
        products.append(Product(name, (part,), tuple(names)))
    return tuple(products)


def learn_products(terms: Terms, data: Columns) -> tuple[Product, ...]:
    """Evaluate the factors, and have formulaic lay the terms out on one stand-in row."""
    import formulaic
    from formulaic.parser.types import Factor, Term

    factors = {factor.text: factor for factor in terms.factors}
    if len(factors) < len({(factor.text, factor.columns) for factor in terms.factors}):
        raise ValueError("A column is named as one of the formula's terms is written. Rename it.")
    parts, stand_ins = {}, {}
    for text, factor in factors.items():
        parts[text], stand_ins[text] = _learn_factor(factor, data)
        require_row_by_row(factor, data)

    def as_factor(f: Expression | float) -> Any:
        is_number = not isinstance(f, Expression)
        return Factor(str(f), eval_method="literal" if is_number else "lookup")

    products = [(1,)] * terms.intercept + list(terms.products)
    formula = formulaic.SimpleFormula([Term(map(as_factor, product)) for product in products])
    row = pd.DataFrame(index=[0])
    options = {"context": stand_ins, "output": "numpy", "na_action": "ignore"}
    try:
        spec = formulaic.model_matrix(formula, row, **options).model_spec
    except (formulaic.errors.FormulaicError, TypeError) as error:
        raise ValueError(f"The formula cannot be evaluated on these data: {error}") from error
    codings = {factor.expr: state.contrasts for factor, state in spec.factor_contrasts.items()}
    learnt = []
    for term, scoped_terms, names in spec.structure:
        label = ":".join(f.expr for f in term.factors if f.expr in parts)
        for scoped in scoped_terms:
            texts = [(f.factor.expr, f.reduced) for f in scoped.factors]
            coded = tuple(_code(parts[text], codings.get(text), less) for text, less in texts)
            width = prod(part.width for part in coded)
            if coded:
                learnt.append(Product(label, coded, tuple(names[:width]), float(scoped.scale)))
            names = names[width:]
    return tuple(learnt)


def require_row_by_row(factor: Expression, data: Columns | pd.DataFrame) -> None:
    """Refuse a factor whose value in one row depends on the rows that come with it.

    The listed functions never do. Other code must not summarise a column, and must give rows the
    same values alone as together.
    """
    if factor.is_listed or not factor.columns:
        return

    def table(rows: Any) -> np.ndarray:
        value = factor.evaluate({name: data[name].iloc[rows] for name in factor.columns})
        value = value.data if isinstance(value, Categories) else value
        return np.asarray(pd.DataFrame(dict(value) if isinstance(value, dict) else np.array(value)))

    def is_same(rows: Any) -> bool:
        try:
            alone = table(rows)
        except ValueError:
            return False
        if whole.dtype.kind == "f" and alone.shape == whole[rows].shape:
            return np.allclose(alone, whole[rows], rtol=1e-9, atol=1e-12, equal_nan=True)
        return np.array_equal(alone, whole[rows])

    whole = table(slice(None))
    probes = set(np.linspace(0, len(whole) - 1, _PROBES).astype(int))
    for values in [*whole.T, *(data[name] for name in factor.columns)]:
        ranks = pd.factorize(values, sort=True)[0]
        probes |= {ranks.argmin(), ranks.argmax()}
    subsets = [*([row] for row in probes), slice(None, None, -2)]
    if any(factor.summaries(data)) or not all(map(is_same, subsets)):
        raise ValueError(
            f"The term {factor} depends on other rows, so it cannot be repeated on new data. Use "
            "center(), scale() or s(), write the number in, or add it to the frame as a column."
        )


def _learn_factor(factor: Expression, data: Columns) -> tuple[Part, Any]:
    """Return a factor with all its levels or columns, and one row of it for formulaic."""
    from formulaic import FactorValues
    from formulaic.transforms import C

    if not factor.columns:
        raise ValueError(f"The term {factor} uses no column of the data.")
    value = factor.evaluate(data)
    is_vector = isinstance(value, pd.Series | np.ndarray) and value.ndim == 1
    if is_vector and read.is_discrete(
        pd.Series(np.asarray(value) if value.dtype == "U" else value)
    ):
        value = Categories(value)
    if isinstance(value, Categories):
        if value.levels is None:
            levels = read.find_levels(pd.Series(value.data), factor.text)
        else:
            levels = pd.Index(list(value.levels))
        options = {"levels": levels.tolist(), "spans_intercept": value.spans_intercept}
        return Part(factor, len(levels), levels), C(levels[:1], value.contrasts, **options)
    fields, numbers = _numeric_columns(value, factor)
    if numbers.shape[1] != len(data[factor.columns[0]]):
        require_row_by_row(factor, data)
        raise ValueError(f"The term {factor} must give one value for each row.")
    if fields is None:
        return Part(factor), np.zeros(1)
    metadata = getattr(value, "__formulaic_metadata__", None)
    spans = bool(metadata and metadata.spans_intercept)
    row = dict.fromkeys(fields, np.zeros(1))
    stand_in = FactorValues(row, kind="numerical", spans_intercept=spans, drop_field=fields[0])
    return Part(factor, len(fields)), stand_in


def _numeric_columns(value: Any, factor: Expression) -> tuple[list | None, np.ndarray]:
    """Return the names of a value's columns, if it has several, and the columns as rows."""
    names = getattr(getattr(value, "__formulaic_metadata__", None), "column_names", None)
    value = getattr(value, "__wrapped__", value)
    try:
        if isinstance(value, dict | pd.DataFrame):
            fields = [name for name in value if not str(name).startswith("__")]
            return fields, np.array([value[name] for name in fields], dtype=np.float64)
        numbers = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The term {factor} must give numbers: {error}") from error
    if numbers.ndim < 2:
        return None, numbers.reshape(1, -1)
    return list(names or range(numbers.shape[1])), numbers.T


def _code(part: Part, contrasts: Any, reduced: bool) -> Part:
    from formulaic.transforms.contrasts import TreatmentContrasts

    if part.levels is None:
        return replace(part, reference=0) if reduced else part
    levels = part.levels.tolist()
    if isinstance(contrasts, TreatmentContrasts):
        base = contrasts.get_drop_field(levels, reduced_rank=False)
        return replace(part, reference=levels.index(base)) if reduced else part
    matrix = np.asarray(contrasts.get_coding_matrix(levels, reduced), dtype=np.float64)
    return part if np.array_equal(matrix, np.eye(len(levels))) else replace(part, contrasts=matrix)
