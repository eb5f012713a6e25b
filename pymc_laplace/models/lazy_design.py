"""A design from Dask collections: the in-memory steps, applied to each partition.

Building reads the data once, or twice if levels or a formula must be learnt before encoding.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pymc_laplace.data.columns import describe_labels, is_categorical, require_present
from pymc_laplace.data.containers import column_names
from pymc_laplace.data.encoding import MAX_LEVELS, Encoding, is_discrete, learn_encoding
from pymc_laplace.data.moments import Moments, combine
from pymc_laplace.data.partitions import join, split
from pymc_laplace.data.table import Request, Table
from pymc_laplace.models.blueprint import Blueprint
from pymc_laplace.models.design import (
    Design,
    Recipe,
    design_in_memory,
    encode_numbers,
    encode_table,
    keep_one_intercept,
    measure_table,
)


@dataclass(frozen=True)
class Survey:
    """What the first pass learns of a partition that has rows."""

    rows: int
    extract: Table  # a few rows that show every label and level
    moments: list[Moments]  # if the encoding was known


def make_design(recipe: Recipe) -> Design:
    """Encode the data, lazily if they are Dask's."""
    if not recipe.request.is_lazy:
        return design_in_memory(recipe)
    import dask

    empty = _empty_like(recipe.request.X)
    predictors = recipe.predictors(column_names(empty))
    response = recipe.formula.response_columns if recipe.formula else []
    partitions = split(recipe.request, [*predictors, *response])
    # Tasks must not carry the collections that they are part of.
    light = replace(recipe, request=recipe.request.without_values())
    encoding = None
    dtypes = empty.dtypes[predictors] if isinstance(empty, pd.DataFrame) else [empty.dtype]
    if recipe.formula is None and all(dtype.kind in "biuf" for dtype in dtypes):
        encoding = learn_encoding(empty, predictors, None, recipe.intercept, 0)

    survey = partial(_survey, light, encoding)
    results = dask.compute(*(partition.submit(survey) for partition in partitions))
    partitions = [partition for partition, found in zip(partitions, results, strict=True) if found]
    surveys = [found for found in results if found]
    if not surveys:
        raise ValueError("The data have no rows.")
    sizes = [found.rows for found in surveys]
    blueprint = recipe.learn(_stack([found.extract for found in surveys]), sum(sizes))
    blueprint.encoding.require_partitionable()

    measured = [found.moments for found in surveys]
    if encoding is None:
        measure = partial(_measure, light, blueprint.without_data())
        measured = dask.compute(*(partition.submit(measure) for partition in partitions))
    moments = combine([part for parts in measured for part in parts])
    blueprint, kept = keep_one_intercept(blueprint, moments)

    encode = partial(_encode, light, blueprint.without_data())
    encoded = [partition.submit(encode) for partition in partitions]
    arrays = {
        name: join([block[name] for block in encoded], sizes, example.shape[1:], example.dtype)
        for name, example in encode_table(surveys[0].extract, blueprint).items()
    }
    return Design(blueprint, arrays, moments.select(kept))


def _empty_like(X: Any) -> pd.DataFrame | np.ndarray:
    if hasattr(X, "columns"):
        return pd.DataFrame({str(name): pd.Series(dtype=dtype) for name, dtype in X.dtypes.items()})
    if X.ndim not in (1, 2) or X.dtype.kind not in "biuf":
        raise ValueError("A Dask array X must be a numeric matrix. Use a Dask frame for text.")
    return np.empty((0, X.shape[1] if X.ndim == 2 else 1), X.dtype)


def _survey(recipe: Recipe, encoding: Encoding | None, request: Request) -> Survey | None:
    table = recipe.read(request)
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
    moments = []
    if encoding is not None:
        arrays = {"X": encoding.encode(table.X), **encode_numbers(table)}
        moments = measure_table(table, encoding, arrays, threads=False)
    return Survey(len(table), table.take(np.unique(np.concatenate(rows))), moments)


def _first_rows(column: pd.Series, what: str) -> np.ndarray:
    require_present(column, what)
    return np.flatnonzero(~column.duplicated().to_numpy())


def _measure(recipe: Recipe, blueprint: Blueprint, request: Request) -> list[Moments]:
    table = recipe.read(request)
    return measure_table(table, blueprint.encoding, encode_table(table, blueprint), threads=False)


def _encode(recipe: Recipe, blueprint: Blueprint, request: Request) -> dict[str, np.ndarray]:
    return encode_table(recipe.read(request), blueprint)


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
