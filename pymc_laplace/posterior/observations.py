"""What cross-validation scores: one variable's observations, and their log densities."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_laplace.graph.constants import stored_constants
from pymc_laplace.graph.holdout import without_rows
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.pointwise import Pointwise, term_shape, untransformed_graph
from pymc_laplace.models.blueprint import Blueprint, find_blueprint
from pymc_laplace.models.generative import generative_model
from pymc_laplace.posterior.class_densities import ClassDensities

#: Some rows' positions, what each adds to the log posterior, and the log density to score it by.
#: The last two are (row, ..., draw), and usually the same array.
type ScoredBlock = tuple[np.ndarray, np.ndarray, np.ndarray]

# Past this many observations, frequency weights are not written out as one value for each.
_MAX_REPEATED = 20_000_000


class LogDensities(Protocol):
    """One observation of each row, under a posterior's draws."""

    count: int
    #: The draws of what the densities depend on, where other values can take their place.
    heads: list[np.ndarray] | None

    def blocks(
        self, rows: np.ndarray, heads: Sequence[np.ndarray] | None = None
    ) -> Iterator[ScoredBlock]:
        """Yield some rows, in rising order, at the draws or at other values of the heads."""


class _TermDensities:
    """The log densities of a likelihood term, shared out among each row's copies."""

    def __init__(self, pointwise: Pointwise, copies: np.ndarray | None) -> None:
        self._pointwise, self._copies = pointwise, copies
        self.count, self.heads = pointwise.count, pointwise.heads

    def blocks(
        self, rows: np.ndarray, heads: Sequence[np.ndarray] | None = None
    ) -> Iterator[ScoredBlock]:
        for at, values in self._pointwise.blocks(rows, heads):
            if self._copies is not None:
                values = values / np.maximum(self._copies[at], 1)[:, None]
            yield at, values, values


class Observations:
    """The observations of one variable of a PyMC model.

    Attributes
    ----------
    copies
        How many observations each row stands for, or None if one. A row of weight w is ⌈w⌉
        equal observations.
    """

    def __init__(self, model: pm.Model, var_name: str | None) -> None:
        self.model, self.name = model, _observed_name(model, var_name)
        self.copies: np.ndarray | None = None

    @cached_property
    def graph(self) -> ModelGraph:
        """The model's graph, in the variables that a result holds."""
        return untransformed_graph(self.model)

    @property
    def needed(self) -> set[str]:
        """The variables that the log density is computed from."""
        return {block.rv.name for block in self.graph.blocks}

    def under(self, posterior: xr.Dataset) -> LogDensities:
        """Return the log densities at a posterior's draws."""
        return _TermDensities(Pointwise(self.graph, self.name, posterior), self.copies)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the log density, with rows first."""
        return term_shape(self.graph, self.name)

    def rows(self) -> np.ndarray:
        """Return the row of each observation."""
        if not self._can_repeat():
            raise ValueError(
                f"The weights add up to over {_MAX_REPEATED:,} observations, which are too many "
                "to deal into folds. Use loo."
            )
        return np.repeat(np.arange(self.shape[0]), 1 if self.copies is None else self.copies)

    def _can_repeat(self) -> bool:
        return self.copies is None or self.copies.sum() <= max(_MAX_REPEATED, len(self.copies))

    def columns(self) -> Mapping[str, Any]:
        """Return the model's named data that has a value for each row."""
        constants = stored_constants(self.model)
        return {name: data for name, data in constants.items() if data.shape == self.shape[:1]}

    def reduced(self, kept: np.ndarray) -> pm.Model:
        """Return the model of a share of each row."""
        return without_rows(self.model, self.name, kept)

    def summarise(self, elpd: np.ndarray, p: np.ndarray, repeated: bool = False) -> dict[str, Any]:
        """Return the fields of an ArviZ `ELPDData`, from values by row or, if repeated, by copy."""
        copies = np.ones(elpd.size) if repeated or self.copies is None else self.copies
        count, values = int(copies.sum()), elpd.ravel()
        total = float(copies @ values)
        variance = copies @ (values - total / count) ** 2 / max(count - 1, 1)
        return {
            "elpd": total,
            "se": float(np.sqrt(count * variance)),
            "p": float(copies @ p.ravel()),
            "n_data_points": count,
            "scale": "log",
            "elpd_i": self.label(elpd, repeated) if self._can_repeat() else None,
        }

    def label(self, values: np.ndarray, repeated: bool = False) -> xr.DataArray:
        """Give values the variable's leading dims, with one value for each observation."""
        named = self.model.named_vars_to_dims.get(self.name, ())
        dims = [
            (named[axis] if axis < len(named) else None) or f"{self.name}_dim_{axis}"
            for axis in range(values.ndim)
        ]
        if self.copies is not None and self._can_repeat():
            rows = self.rows()
            return xr.DataArray(
                values if repeated else values[rows], {"row": (dims[0], rows)}, dims
            )
        coords = {}
        for dim, size in zip(dims, values.shape, strict=True):
            labels = self.model.coords.get(dim) or ()
            labels = pd.Index(labels, tupleize_cols=False) if len(labels) == size else range(size)
            coords[dim] = (dim, np.asarray(labels))
        return xr.DataArray(values, coords, dims)


class BuiltObservations(Observations):
    """The outcomes of a builder's regression, whose rows may have weights and groups."""

    def __init__(self, model: pm.Model, var_name: str | None, blueprint: Blueprint) -> None:
        super().__init__(model, var_name)
        assert blueprint.snapshot is not None
        self._blueprint, self._snapshot = blueprint, blueprint.snapshot
        if "weights" in self._snapshot.arrays:
            self.copies = np.ceil(np.asarray(self._array("weights"))).astype(int)

    def _array(self, name: str) -> Any:
        """Return an array as the model has it now. Sparse and Dask ones cannot be replaced."""
        variable = self.model.named_vars.get(name)
        if hasattr(variable, "get_value"):
            return variable.get_value(borrow=True)
        return self._snapshot.arrays[name.removesuffix("_data")]

    def columns(self) -> Mapping[str, Any]:
        """Return the grouping factors, and the columns of the table that the model was given."""
        table = self._snapshot.request.X
        columns = {name: table[name] for name in getattr(table, "columns", ())}
        return columns | {g.name: self._array(f"{g.dim}_index") for g in self._blueprint.groups}


class ClassObservations(BuiltObservations):
    """The labels of a generative model, scored given their rows and left out along with them."""

    @cached_property
    def _codes(self) -> np.ndarray:
        return np.asarray(self._array("y_data"))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """One value for each row."""
        return self._codes.shape

    @property
    def needed(self) -> set[str]:
        """The classes' parameters in the data's units."""
        return {"shares", "mu", "sigma", "covariance"} & self.model.named_vars.keys()

    def under(self, posterior: xr.Dataset) -> LogDensities:
        """Return the log densities at a posterior's draws."""
        return ClassDensities(self._array("X_data"), self._codes, posterior)

    def reduced(self, kept: np.ndarray) -> pm.Model:
        """Build the model again on the rows that are kept, as it may hold only their sums."""
        rows, classes = np.flatnonzero(kept), self._blueprint.classes
        counts = np.bincount(self._codes[rows], minlength=len(classes))
        if not counts.all():
            raise ValueError(
                f"One fold holds every row of class {classes.tolist()[counts.argmin()]!r}, so the "
                "others cannot place it. Use other folds, or loo."
            )
        shares = self.model["shares"].owner
        return generative_model(
            self._array("X_data")[rows],
            self._codes[rows],
            covariance=self._blueprint.covariance or "shared",
            concentration=shares.op.dist_params(shares)[0].data,
            pointwise=False,
        )


def observations_of(model: pm.Model, var_name: str | None) -> Observations:
    """Return what cross-validation scores in a model."""
    if (blueprint := find_blueprint(model)) is None:
        return Observations(model, var_name)
    if blueprint.link.is_generative and var_name is None:
        return ClassObservations(model, "y", blueprint)
    return BuiltObservations(model, var_name, blueprint)


def _observed_name(model: pm.Model, var_name: str | None) -> str:
    names = [variable.name for variable in model.observed_RVs or model.potentials]
    if var_name is not None and var_name in names:
        return var_name
    if var_name is None and len(names) == 1:
        return names[0]
    if not names:
        raise ValueError("The model has no observed variable, so there is nothing to predict.")
    raise ValueError(f"Set var_name to one of the model's observed variables: {names}.")
