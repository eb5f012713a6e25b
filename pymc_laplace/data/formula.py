"""Formulas, through formulaic: which columns they read, and the matrix they make."""

import ast
import builtins
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pymc_laplace.data.table import require_columns


@dataclass(frozen=True)
class Formula:
    """A parsed `response ~ terms`."""

    response: Any
    terms: Any
    response_columns: list[str]
    columns: list[str]
    intercept: bool

    @property
    def categorical_columns(self) -> set[str]:
        """The columns that are declared categorical as `C(column)` or `C(column, ...)`."""
        return {categorical_column(factor) for factor in _factors(self.terms)} & set(self.columns)

    @property
    def computes(self) -> bool:
        """Whether any term is an expression rather than a column."""
        return any(factor.eval_method.value == "python" for factor in _factors(self.terms))

    def read_response(self, frame: pd.DataFrame) -> pd.Series:
        """Return the left-hand side, with its labels if it is a plain column."""
        (factor,) = _factors(self.response)
        if factor.eval_method.value == "lookup":
            return frame[factor.expr]
        values = materialize(self.response, frame)
        if values.shape[1] != 1:
            raise ValueError(
                f"The response {factor.expr} must be a column or give one number per row."
            )
        # A comparison with a missing value is False, which would pass for a label.
        present = frame[self.response_columns].notna().all(axis=1)
        return pd.Series(np.asarray(values)[:, 0], index=frame.index).where(present)


def parse_formula(text: str, available: list[str], reserved: list[str], intercept: bool) -> Formula:
    """Parse a formula in which `.` stands for the available columns that are not reserved."""
    import formulaic

    if re.search(r"\(\s*1\s*\|", text):
        raise ValueError("Give varying intercepts as groups='column', not as (1 | column).")
    free = [name for name in available if name not in reserved]
    try:
        parsed = formulaic.Formula.from_spec(
            text, context={"__formulaic_variables_available__": free}
        )
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(f"The formula {text!r} cannot be read: {error}") from error
    sides = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    response, terms = sides
    is_simple = all(isinstance(side, formulaic.SimpleFormula) for side in sides)
    if not is_simple or len(_factors(response)) != 1:
        raise ValueError(f"The formula {text!r} must have the form 'response ~ terms'.")

    response_columns, columns = (
        list(dict.fromkeys(name for f in _factors(side) for name in _variables(f, available)))
        for side in sides
    )
    purpose = "the formula uses (put names with spaces or symbols in `backticks`)"
    require_columns(available, response_columns + columns, purpose)
    kept = [term for term in terms if intercept or term.degree > 0]  # type: ignore[union-attr]
    has_intercept = any(term.degree == 0 for term in kept)
    if has_intercept and "Intercept" in columns:
        raise ValueError("The formula has its own intercept. Drop or rename column 'Intercept'.")
    return Formula(
        response, formulaic.SimpleFormula(kept), response_columns, columns, has_intercept
    )


def materialize(spec: Any, frame: pd.DataFrame) -> Any:
    """Return the model matrix of terms, or of the `model_spec` of an earlier matrix."""
    import formulaic

    try:
        # The caller names the column and row of any value that is not finite.
        with np.errstate(all="ignore"):
            return formulaic.model_matrix(
                spec, frame.reset_index(drop=True), context={}, output="numpy", na_action="ignore"
            )
    except formulaic.errors.FormulaicError as error:
        raise ValueError(f"The formula cannot be evaluated on these data: {error}") from error


@contextmanager
def refusing_unseen_levels(factors: list[str]) -> Iterator[None]:
    """Raise where formulaic would warn and encode a new level of these factors as the first."""
    from formulaic.errors import DataMismatchWarning

    # Warning filters are shared by all threads, so leave them alone unless there is a need.
    with (
        warnings.catch_warnings(action="error", category=DataMismatchWarning)
        if factors
        else nullcontext()
    ):
        try:
            yield
        except DataMismatchWarning as error:
            raise ValueError(
                f"{' or '.join(factors)} has a level that the model was not built with. Drop "
                "those rows, or list every level with C(..., levels=[...])."
            ) from error


def categorical_column(factor: Any) -> str:
    """Return the first argument of a factor `C(...)`, or "" for any other factor."""
    match = re.match(r"C\((?:`(.+?)`|([^,)]+))[,)]", factor.expr)
    return match[1] or match[2] if match else ""


def _factors(terms: Any) -> list[Any]:
    return [factor for term in terms for factor in term.factors]


def _variables(factor: Any, available: list[str]) -> list[str]:
    """Return the columns that a factor reads."""
    from formulaic.transforms import TRANSFORMS
    from formulaic.utils.code import sanitize_variable_names

    if factor.eval_method.value != "python":
        return [factor.expr] if factor.eval_method.value == "lookup" else []
    # formulaic's own list misses the arguments of stateful transforms and of chained methods.
    aliases: dict[str, str] = {}
    names = []
    for node in ast.walk(ast.parse(sanitize_variable_names(factor.expr, {}, aliases))):
        match node:
            case ast.Name(id=name):
                names.append(aliases.get(name, name))
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                names.append(name)
    functions = {*TRANSFORMS, *dir(builtins)}
    return [name for name in names if name in available or name not in functions]
