"""What cross-validation scores: one variable's observations, and their log densities."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_laplace.fit import fit_quietly
from pymc_laplace.graph.constants import stored_constants
from pymc_laplace.graph.holdout import without_rows
from pymc_laplace.graph.pointwise import Pointwise, term_shape, untransformed_graph

#: Some rows' positions, what each adds to the log posterior, and the log density to score it by.
#: The last two are (row, ..., draw), and usually the same array.
type ScoredBlock = tuple[np.ndarray, np.ndarray, np.ndarray]

# Past this many observations, frequency weights are not written out as one value for each.
_MAX_REPEATED = 20_000_000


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
        self.graph = untransformed_graph(model)
        weights = _frequency_weights(model)
        self.copies = None if weights is None else np.ceil(weights).astype(int)

    @property
    def needed(self) -> set[str]:
        """The variables that the log density is computed from."""
        return {block.rv.name for block in self.graph.blocks}

    def under(self, posterior: xr.Dataset) -> "LogDensities":
        """Return the log densities at a posterior's draws."""
        return LogDensities(Pointwise(self.graph, self.name, posterior), self.copies)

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

    def refit(
        self, kept: np.ndarray, start: Mapping[str, np.ndarray], rng: np.random.Generator
    ) -> xr.Dataset:
        """Return the posterior given a share of each row."""
        reduced = without_rows(self.model, self.name, kept)
        result = fit_quietly(reduced, self.needed, initvals=start, random_seed=rng)
        return result["posterior"].to_dataset()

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


class LogDensities:
    """One observation of each row, under a posterior's draws."""

    def __init__(self, pointwise: Pointwise, copies: np.ndarray | None) -> None:
        self._pointwise, self._copies = pointwise, copies
        self.shape, self.count, self.heads = pointwise.shape, pointwise.count, pointwise.heads

    def blocks(
        self, rows: np.ndarray | None = None, heads: Sequence[np.ndarray] | None = None
    ) -> Iterator[ScoredBlock]:
        """Yield some rows, at the draws or at other values of the heads."""
        for at, values in self._pointwise.blocks(rows, heads):
            if self._copies is not None:
                values = values / np.maximum(self._copies[at], 1)[:, None]
            yield at, values, values


def observations_of(model: pm.Model, var_name: str | None) -> Observations:
    """Return what cross-validation scores in a model."""
    return Observations(model, var_name)


def _observed_name(model: pm.Model, var_name: str | None) -> str:
    names = [variable.name for variable in model.observed_RVs or model.potentials]
    if var_name is not None and var_name in names:
        return var_name
    if var_name is None and len(names) == 1:
        return names[0]
    if not names:
        raise ValueError("The model has no observed variable, so there is nothing to predict.")
    raise ValueError(f"Set var_name to one of the model's observed variables: {names}.")


def _frequency_weights(model: pm.Model) -> np.ndarray | None:
    if not hasattr(model, "laplace_blueprint") or "weights" not in model.named_vars:
        return None
    return model["weights"].get_value()
