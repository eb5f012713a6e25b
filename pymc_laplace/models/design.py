"""From a builder's arguments to checked arrays, by steps that also work on one partition."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pymc_laplace.data import columns as read
from pymc_laplace.data.containers import column_names
from pymc_laplace.data.encoding import Encoding, learn_encoding, select_columns
from pymc_laplace.data.formula import Formula, parse_formula
from pymc_laplace.data.moments import Moments, combine, measure
from pymc_laplace.data.table import Request, Table, make_request, read_table
from pymc_laplace.models.blueprint import Blueprint, Grouping, Link


@dataclass(frozen=True)
class Recipe:
    """What the user asked for, before any row has been read."""

    link: Link
    request: Request
    formula: Formula | None
    intercept: bool
    baseline: Any

    def read(self, request: Request) -> Table:
        """Read the request, or one partition of it."""
        table = read_table(request)
        if self.formula is None:
            return table
        return replace(
            table, arguments={**table.arguments, "y": self.formula.read_response(table.X)}
        )

    def predictors(self, available: list[str]) -> list[str]:
        """Return the columns that are predictors."""
        if self.formula is not None:
            return self.formula.columns
        taken = set(self.request.named_columns)
        return [name for name in available if name not in taken]

    def learn(self, table: Table, rows: int) -> Blueprint:
        """Learn from a table that has every label and level of data with this many rows."""
        if rows == 0:
            raise ValueError("The data have no rows.")
        if "trials" in table.arguments:
            if self.baseline is not None:
                raise ValueError(
                    "With trials=, y counts successes, so there is no baseline= to name."
                )
            classes = pd.Index([0, 1])
        else:
            classes = _find_classes(table.arguments["y"], self.link)
        if self.baseline is not None and self.baseline not in classes.tolist():
            raise ValueError(
                f"baseline={self.baseline!r} is not a class of y: {read.examples(classes, 12)}."
            )
        baseline = 0 if self.baseline is None else classes.tolist().index(self.baseline)
        columns = self.predictors(column_names(table.X))
        encoding = learn_encoding(table.X, columns, self.formula, self.intercept, rows)
        groups = tuple(
            Grouping(name, read.find_levels(column, f"Group {name!r}"))
            for name, column in table.groups.items()
        )
        has_offset = "offset" in table.arguments
        return Blueprint(
            self.link, classes, baseline, encoding, self.intercept, groups, has_offset, self.request
        )


@dataclass(frozen=True)
class Design:
    """A blueprint with its row-aligned arrays, which are NumPy, SciPy or Dask arrays."""

    blueprint: Blueprint
    arrays: dict[str, Any]
    moments: Moments


def make_recipe(
    X: Any, y: Any, link: Link, intercept: bool, baseline: Any, **row_arguments: Any
) -> Recipe:
    """Interpret (X, y), which may also be (formula, frame)."""
    if not isinstance(X, str):
        if y is None:
            raise ValueError("y is None. Give one label per row, or the name of a column of X.")
        return Recipe(link, make_request(X, y=y, **row_arguments), None, intercept, baseline)
    request = make_request(y, **row_arguments)
    if not hasattr(request.X, "columns"):
        raise TypeError(f"A formula must be followed by a data frame, not {type(y).__name__}.")
    available = [str(name) for name in request.X.columns]
    formula = parse_formula(X, available, request.named_columns, intercept)
    return Recipe(link, request, formula, formula.intercept, baseline)


def design_in_memory(recipe: Recipe) -> Design:
    """Encode data that fit in memory."""
    table = recipe.read(recipe.request)
    blueprint = recipe.learn(table, len(table))
    if isinstance(table.X, pd.DataFrame):
        _check_predictors(table.X, table.arguments["y"], blueprint.encoding)
    arrays = encode_table(table, blueprint)
    moments = combine(measure_table(table, blueprint.encoding, arrays, threads=True))
    blueprint, kept = keep_one_intercept(blueprint, moments)
    if not kept.all():
        arrays["X"] = select_columns(arrays["X"], np.flatnonzero(kept).tolist())
    return Design(blueprint, arrays, moments.select(kept))


def encode_table(table: Table, blueprint: Blueprint) -> dict[str, Any]:
    """Return the model's data by name: "X", "y", any other row arguments, and group indices."""
    y = table.arguments["y"]
    arrays = {"X": blueprint.encoding.encode(table.X), **encode_numbers(table)}
    if "trials" in arrays:
        successes = read.to_numbers(y, "y")
        bad = (successes % 1 != 0) | (successes < 0) | (successes > arrays["trials"])
        remedy = "With trials=, y counts successes; multiply proportions by the trials."
        read.refuse_rows(bad, y.index, "y is not a whole number from 0 to trials", remedy)
        arrays["y"] = successes.astype(np.int64)
    else:
        arrays["y"] = read.to_codes(y, blueprint.outcomes, "y")
    for group in blueprint.groups:
        column = table.groups[group.name]
        arrays[f"{group.dim}_index"] = read.to_codes(column, group.levels, f"Group {group.name!r}")
    return arrays


def encode_numbers(table: Table) -> dict[str, np.ndarray]:
    """Return the trials, weights and offset that the table has."""
    arrays = {}
    for name in [name for name in table.arguments if name != "y"]:
        column = table.arguments[name]
        values = read.to_numbers(column, name)
        if name != "offset":
            read.refuse_rows(values < 0, column.index, f"{name} is negative", "Correct the values.")
        if name == "trials":
            fraction = values % 1 != 0
            read.refuse_rows(fraction, column.index, "trials is not whole", "Use weights= instead.")
            values = values.astype(np.int64)
        arrays[name] = values
    return arrays


def measure_table(
    table: Table, encoding: Encoding, arrays: dict[str, Any], threads: bool
) -> list[Moments]:
    """Measure the encoded columns, counting a row as often as its weight and trials say."""
    counts = [arrays[name] for name in ("weights", "trials") if name in arrays]
    weights = np.prod(counts, axis=0, dtype=np.float64) if counts else None
    return measure(arrays["X"], weights, encoding.features, table.index, threads)


def keep_one_intercept(blueprint: Blueprint, moments: Moments) -> tuple[Blueprint, np.ndarray]:
    """Drop columns of ones that repeat the intercept, and flag the columns that stay."""
    repeated = moments.ones & blueprint.intercept
    if repeated.any():
        blueprint = replace(blueprint, encoding=blueprint.encoding.without(repeated))
    features = pd.Index(blueprint.features)
    if features.has_duplicates:
        name = features[features.duplicated()][0]
        raise ValueError(f"Two coefficients would be named {name!r}. Rename that column.")
    if features.empty:
        raise ValueError("The model has neither predictors nor an intercept.")
    return blueprint, ~repeated


def _check_predictors(X: pd.DataFrame, y: pd.Series, encoding: Encoding) -> None:
    """Catch the columns that come along when a whole frame is passed as X."""
    if (name := str(y.name)) in encoding.columns and X[name].array.equals(y.array):
        raise ValueError(
            f"Column {name!r} is both y and a predictor. Drop it from the predictors; passing "
            f"y={name!r} does so."
        )
    read.warn_if_id(X, (name for name in encoding.columns if name not in encoding.levels))


def _find_classes(y: pd.Series, link: Link) -> pd.Index:
    what = read.describe_labels(y)
    classes = read.find_levels(y, what)
    is_float = classes.dtype.kind == "f" and not read.is_categorical(y)
    if is_float and len(fractions := classes[classes % 1 != 0]):
        raise ValueError(
            f"{what} holds probabilities or continuous values ({read.examples(fractions, 3)}), not "
            "class labels. For proportions, pass the counts of successes as y, with trials=."
        )
    if len(classes) < 2:
        raise ValueError(
            f"{what} has only one class, {read.examples(classes)}. A fit needs two or more."
        )
    if len(classes) > 2 and link in ("logit", "probit"):
        raise ValueError(
            f"{what} has {len(classes)} classes ({read.examples(classes)}), but this model is "
            "binary. Use softmax_model, or trials= if y counts successes."
        )
    return classes
