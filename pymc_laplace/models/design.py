"""From a builder's arguments to checked arrays, by steps that also work on one partition."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pymc_laplace.data import columns as read
from pymc_laplace.data.encoding import Encoding, select_columns
from pymc_laplace.data.moments import Moments, combine, measure
from pymc_laplace.data.snapshot import Seal, Snapshot, is_borrowed, own_copy, with_own_rows
from pymc_laplace.data.table import Table, read_table
from pymc_laplace.models.blueprint import Blueprint, smooth_stem, stem
from pymc_laplace.models.fingerprint import make_fingerprint, outcome_totals
from pymc_laplace.models.recipe import Recipe


@dataclass(frozen=True)
class Design:
    """A blueprint with its row-aligned arrays, which are NumPy, SciPy or Dask arrays."""

    blueprint: Blueprint
    arrays: dict[str, Any]
    moments: Moments  # of all the encoding's columns
    fingerprint: dict[str, Any]


def design_in_memory(recipe: Recipe) -> Design:
    """Encode data that fit in memory."""
    request = own_copy(recipe.request)
    table = read_table(request)
    blueprint = recipe.learn(table, len(table))
    if isinstance(table.X, pd.DataFrame):
        _check_predictors(table.X, table.arguments["y"], blueprint.encoding)
    matrix = blueprint.encoding.encode(table.X)
    arrays = encode_rows(table, blueprint)
    moments = combine(measure_table(table, blueprint.encoding, matrix, arrays, threads=True))
    if recipe.earlier is None:
        blueprint, kept = keep_one_intercept(blueprint, moments, recipe.intercept)
        if not kept.all():
            matrix = select_columns(matrix, np.flatnonzero(kept).tolist())
            moments = moments.select(kept)
    arrays = split_matrix(matrix, blueprint.encoding) | arrays
    fingerprint = make_fingerprint(len(table), outcome_totals(arrays, len(blueprint.classes)))
    features = np.arange(len(blueprint.encoding.features))
    seal = Seal.of(arrays["X"], moments.select(features)) if is_borrowed(request.X) else None
    snapshot = Snapshot(with_own_rows(request, table), arrays, fingerprint, seal)
    return Design(replace(blueprint, snapshot=snapshot), arrays, moments, fingerprint)


def split_matrix(matrix: Any, encoding: Encoding) -> dict[str, Any]:
    """Return "X", and the columns of each smooth and each factor's slopes, by their data names."""
    if not encoding.extras:
        return {"X": matrix}
    spans = {"X": slice(len(encoding.features))}
    spans |= {f"{smooth_stem(smooth)}_basis": encoding.span(smooth) for smooth in encoding.smooths}
    spans |= {f"{stem(slopes.group)}_columns": encoding.span(slopes) for slopes in encoding.slopes}
    return {name: np.ascontiguousarray(matrix[:, span]) for name, span in spans.items()}


def encode_rows(table: Table, blueprint: Blueprint) -> dict[str, np.ndarray]:
    """Return the model's vectors by name: "y", any other row arguments, and group indices."""
    arrays = encode_numbers(table)
    arrays["y"] = encode_outcomes(table, blueprint.outcomes, arrays.get("trials"))
    for group in blueprint.groups:
        column = table.groups[group.name]
        arrays[f"{group.dim}_index"] = read.to_codes(column, group.levels, f"Group {group.name!r}")
    return arrays


def encode_outcomes(table: Table, outcomes: pd.Index, trials: np.ndarray | None) -> np.ndarray:
    """Return the rows' positions among the outcomes or, with trials, their successes."""
    y = table.arguments["y"]
    if trials is None:
        codes = read.to_codes(y, outcomes, "y")
        if (codes < 0).any():
            remedy = f"The classes are {read.examples(outcomes, 12)}."
            read.refuse_rows(codes < 0, y.index, "y has a new class", remedy)
        return codes
    successes = read.to_numbers(y, "y")
    bad = (successes % 1 != 0) | (successes < 0) | (successes > trials)
    remedy = "With trials=, y counts successes; multiply proportions by the trials."
    read.refuse_rows(bad, y.index, "y is not a whole number from 0 to trials", remedy)
    return successes.astype(np.int64)


def encode_numbers(table: Table) -> dict[str, np.ndarray]:
    """Return the trials, weights and offset that the table has."""
    arrays = {}
    for name in [name for name in table.arguments if name != "y"]:
        column = table.arguments[name]
        values = read.to_numbers(column, name).copy()
        if name != "offset":
            read.refuse_rows(values < 0, column.index, f"{name} is negative", "Correct the values.")
        if name == "trials":
            fraction = values % 1 != 0
            read.refuse_rows(fraction, column.index, "trials is not whole", "Use weights= instead.")
            values = values.astype(np.int64)
        arrays[name] = values
    return arrays


def measure_table(
    table: Table, encoding: Encoding, matrix: Any, numbers: dict[str, Any], threads: bool
) -> list[Moments]:
    """Measure the encoded columns, counting a row as often as its weight and trials say."""
    counts = [numbers[name] for name in ("weights", "trials") if name in numbers]
    weights = np.prod(counts, axis=0, dtype=np.float64) if counts else None
    return measure(matrix, weights, encoding.names, table.index, threads)


def keep_one_intercept(
    blueprint: Blueprint, moments: Moments, intercept: bool
) -> tuple[Blueprint, np.ndarray]:
    """Drop features of ones that repeat the intercept, and flag the columns that stay."""
    repeated = moments.ones & intercept
    repeated[len(blueprint.encoding.features) :] = False
    if repeated.any():
        encoding = blueprint.encoding.without(np.flatnonzero(repeated))
        blueprint = replace(blueprint, encoding=encoding)
    if len(set(blueprint.features)) < len(blueprint.features):
        features = pd.Index(blueprint.features)
        name = features[features.duplicated()][0]
        raise ValueError(f"Two coefficients would be named {name!r}. Rename that column.")
    if not (blueprint.features or intercept or (blueprint.groups and not blueprint.link.by_class)):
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
