"""A design from Dask collections: the in-memory steps, applied to each partition.

Building reads the data once, or twice if levels or a formula must be learnt before encoding.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pymc_laplace.data.columns import (
    describe_labels,
    is_categorical,
    is_discrete,
    require_present,
    to_codes,
)
from pymc_laplace.data.containers import column_names
from pymc_laplace.data.encoding import MAX_LEVELS, Encoding, learn_encoding
from pymc_laplace.data.expression import Expression
from pymc_laplace.data.moments import Moments, combine
from pymc_laplace.data.partitions import join, split
from pymc_laplace.data.snapshot import Snapshot
from pymc_laplace.data.table import Request, Table, read_table
from pymc_laplace.data.terms import require_row_by_row
from pymc_laplace.models.blueprint import Blueprint
from pymc_laplace.models.design import (
    Design,
    design_in_memory,
    encode_numbers,
    encode_outcomes,
    encode_rows,
    keep_one_intercept,
    measure_table,
    split_matrix,
)
from pymc_laplace.models.fingerprint import make_fingerprint, outcome_totals
from pymc_laplace.models.recipe import Recipe


@dataclass(frozen=True)
class Survey:
    """What the first pass learns of a partition that has rows."""

    rows: int
    extract: Table  # a few rows that show every label and level
    moments: list[Moments]  # if the encoding was known
    classes: pd.Index  # those in the partition
    totals: np.ndarray  # of their outcomes


def make_design(recipe: Recipe) -> Design:
    """Encode the data, lazily if they are Dask's."""
    if not recipe.request.is_lazy:
        return design_in_memory(recipe)
    import dask

    empty = _empty_like(recipe.request.X)
    predictors = recipe.predictors(column_names(empty))
    partitions = split(recipe.request, predictors)
    # Tasks must not carry the collections that they are part of.
    light = replace(recipe, request=recipe.request.without_values())
    encoding = None
    dtypes = empty.dtypes[predictors] if isinstance(empty, pd.DataFrame) else [empty.dtype]
    if (
        recipe.formula is None
        and not recipe.earlier
        and all(dtype.kind in "biuf" for dtype in dtypes)
    ):
        encoding = learn_encoding(empty, predictors, None, recipe.intercept, 0)

    survey = partial(_survey, light, encoding)
    results = dask.compute(*(partition.submit(survey) for partition in partitions))
    partitions = [partition for partition, found in zip(partitions, results, strict=True) if found]
    surveys = [found for found in results if found]
    if not surveys:
        raise ValueError("The data have no rows.")
    sizes = [found.rows for found in surveys]
    extract = _stack([found.extract for found in surveys])
    blueprint = recipe.learn(extract, sum(sizes))
    if recipe.earlier is None:
        blueprint.encoding.require_partitionable()
    for source in recipe.request.arguments.values():
        if isinstance(source, Expression):
            require_row_by_row(source, extract.X)
            if source.state:
                raise ValueError(f"{source} is learnt from all the rows. Add it as a column.")

    measured = [found.moments for found in surveys]
    if encoding is None:
        measure = partial(_measure, blueprint.encoding)
        measured = dask.compute(*(partition.submit(measure) for partition in partitions))
    moments = combine([part for parts in measured for part in parts])
    if recipe.earlier is None:
        blueprint, kept = keep_one_intercept(blueprint, moments, recipe.intercept)
        moments = moments.select(kept)

    encoded = [partition.submit(partial(_encode, blueprint)) for partition in partitions]
    arrays = {
        name: join([block[name] for block in encoded], sizes, example.shape[1:], example.dtype)
        for name, example in _encode_table(surveys[0].extract, blueprint).items()
    }
    totals = np.zeros(len(blueprint.classes) + 1)
    for found in surveys:
        codes = to_codes(found.classes.to_series(), blueprint.outcomes, "y")
        totals[[*codes, -1]] += found.totals
    fingerprint = make_fingerprint(sum(sizes), totals)
    snapshot = Snapshot(recipe.request, arrays, fingerprint)
    return Design(replace(blueprint, snapshot=snapshot), arrays, moments, fingerprint)


def _empty_like(X: Any) -> pd.DataFrame | np.ndarray:
    if hasattr(X, "columns"):
        return pd.DataFrame({str(name): pd.Series(dtype=dtype) for name, dtype in X.dtypes.items()})
    if X.ndim not in (1, 2) or X.dtype.kind not in "biuf":
        raise ValueError("A Dask array X must be a numeric matrix. Use a Dask frame for text.")
    return np.empty((0, X.shape[1] if X.ndim == 2 else 1), X.dtype)


def _survey(recipe: Recipe, encoding: Encoding | None, request: Request) -> Survey | None:
    table = read_table(request)
    if not len(table):
        return None
    if not isinstance(table.X, pd.DataFrame | np.ndarray):
        raise ValueError("A Dask array X must have dense chunks. Pass a SciPy matrix whole.")
    labelled = {describe_labels(table.arguments["y"]): table.arguments["y"]}
    if isinstance(table.X, pd.DataFrame):
        declared = recipe.formula.categorical_columns if recipe.formula else set()
        for name in recipe.predictors(list(table.X.columns)):
            if name in declared or is_discrete(table.X[name]):
                labelled[f"Column {name!r}"] = table.X[name]
    # One level more than the limit is enough to be refused; groups have no limit.
    rows = [_first_rows(column, what)[: MAX_LEVELS + 1] for what, column in labelled.items()]
    rows += [_first_rows(column, f"Group {name!r}") for name, column in table.groups.items()]
    moments, numbers = [], encode_numbers(table)
    if encoding is not None:
        moments = measure_table(table, encoding, encoding.encode(table.X), numbers, threads=False)
    if "trials" in numbers:
        classes = pd.Index([0, 1])
        codes = encode_outcomes(table, classes, numbers["trials"])
    else:
        codes, classes = pd.factorize(table.arguments["y"])
    totals = outcome_totals(numbers | {"y": codes}, len(classes))
    extract = table.take(np.unique(np.concatenate(rows)))
    return Survey(len(table), extract, moments, classes, totals)


def _first_rows(column: pd.Series, what: str) -> np.ndarray:
    require_present(column, what)
    return np.flatnonzero(~column.duplicated().to_numpy())


def _measure(encoding: Encoding, request: Request) -> list[Moments]:
    table = read_table(request)
    matrix = encoding.encode(table.X)
    return measure_table(table, encoding, matrix, encode_numbers(table), threads=False)


def _encode(blueprint: Blueprint, request: Request) -> dict[str, np.ndarray]:
    return _encode_table(read_table(request), blueprint)


def _encode_table(table: Table, blueprint: Blueprint) -> dict[str, np.ndarray]:
    encoding = blueprint.encoding
    return split_matrix(encoding.encode(table.X), encoding) | encode_rows(table, blueprint)


def _stack(tables: list[Table]) -> Table:
    first = tables[0]
    if isinstance(first.X, pd.DataFrame):
        X = pd.DataFrame({name: _concat([t.X[name] for t in tables]) for name in first.X.columns})
    else:
        X = np.concatenate([table.X for table in tables])
    arguments = {name: _concat([t.arguments[name] for t in tables]) for name in first.arguments}
    groups = {name: _concat([t.groups[name] for t in tables]) for name in first.groups}
    return Table(X, arguments, groups)


def _concat(columns: list[pd.Series]) -> pd.Series:
    """Concatenate; partitions that disagree on a categorical's levels give their sorted union."""
    if all(column.dtype == columns[0].dtype for column in columns):
        return pd.concat(columns, ignore_index=True)
    joined = pd.concat([column.astype(object) for column in columns], ignore_index=True)
    return joined.astype("category") if is_categorical(columns[0]) else joined.infer_objects()
