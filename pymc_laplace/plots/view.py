"""A slice through the predictors: some columns vary, and the rest are held at typical values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_laplace.data.columns import examples
from pymc_laplace.data.containers import take_rows
from pymc_laplace.data.encoding import Encoding
from pymc_laplace.data.table import Table, make_request
from pymc_laplace.models.blueprint import Blueprint
from pymc_laplace.models.design import encode_numbers, encode_outcomes
from pymc_laplace.models.stored import blueprint_of
from pymc_laplace.plots.style import BESIDE, Entries, add_legend, plain
from pymc_laplace.posterior.changes import column_values, read_rows, require_predictors
from pymc_laplace.posterior.marginals import posterior_of
from pymc_laplace.posterior.predict import predict_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# More observations than this only hide each other.
_MAX_POINTS = 1000
_MAX_CURVES = 24


@dataclass(frozen=True)
class View:
    """The columns that a plot varies, the values of everything else, and the data to show."""

    blueprint: Blueprint  # with only the groups that `held` names
    posterior: xr.Dataset
    columns: list[str]
    held: dict[str, Any]  # the other predictors, and any groups and offset
    is_prior: bool
    lacks_groups: bool
    X: Any
    shown: np.ndarray  # the rows to draw
    observed: np.ndarray | None  # their outcome codes, or shares of successes

    @classmethod
    def of(
        cls, idata: Any, model: Any, columns: Any, count: int, at: Mapping | None, X: Any
    ) -> "View":
        """Check a plot's arguments, and choose the values that it holds fixed."""
        whole, at = blueprint_of(idata, model), dict(at or {})
        groups = [group.name for group in whole.groups]
        blueprint = whole.without_groups(keep=at)
        encoding = blueprint.encoding
        columns = encoding.columns if columns is None else columns
        columns = [columns] if isinstance(columns, str) else list(columns)
        if len(set(columns)) != count or len(columns) != count:
            raise ValueError(f"Name {count} of the columns {examples(encoding.columns, 12)}.")
        context = [*groups, *["offset"] * blueprint.has_offset]
        require_predictors(encoding, columns)
        require_predictors(whole.encoding, [name for name in at if name not in context])
        if X is None:
            table, _ = read_rows(whole)
        else:
            # New rows give only ranges and typical values, so any group and offset will do.
            anywhere = {group.name: 0 for group in blueprint.groups}
            table, _ = read_rows(blueprint, X, anywhere, 0.0 if "offset" in at else None)
        rows = encoding.align(table.X)
        held = {
            name: at[name] if name in at else _typical(rows, encoding, name)
            for name in encoding.columns
            if name not in columns
        }
        held |= {name: at[name] for name in context if name in at}
        if blueprint.has_offset:
            held.setdefault("offset", np.median(encode_numbers(table)["offset"]))
        present = getattr(idata, "children", {})
        is_prior = "prior" in present and "posterior" not in present
        draws = posterior_of(idata["prior"] if is_prior else idata)
        shown = np.sort(np.random.default_rng(0).permutation(len(table))[:_MAX_POINTS])
        observed = _outcomes(blueprint, table)[shown] if X is None else None
        lacks_groups = len(blueprint.groups) < len(groups)
        return cls(blueprint, draws, columns, held, is_prior, lacks_groups, rows, shown, observed)

    def cases(self) -> list[tuple[str, "View"]]:
        """Return a label and a view for each combination of the values that `at` lists."""
        listed = {name: list(values) for name, values in self.held.items() if _is_several(values)}
        if not 0 < (count := prod(map(len, listed.values()))) <= _MAX_CURVES:
            raise ValueError(f"at= asks for {count} curves. Give from 1 to {_MAX_CURVES}.")
        choices = [dict(zip(listed, values, strict=True)) for values in product(*listed.values())]
        return [(", ".join(_describe(c)), replace(self, held=self.held | c)) for c in choices]

    def grid(self, name: str, limits: tuple[float, float] | None, size: int) -> np.ndarray:
        """Span a numeric column."""
        encoding = self.blueprint.encoding
        if name in encoding.levels:
            raise ValueError(f"Column {name!r} is categorical. Fix its level with at=.")
        values = column_values(self.X, encoding, name)
        low, high = (values.min(), values.max()) if limits is None else limits
        if not low < high:
            raise ValueError(f"Column {name!r} has no range to draw: {low} to {high}.")
        return np.linspace(low, high, size)

    def points(self, name: str) -> np.ndarray:
        """Return a column in the rows to draw."""
        return column_values(take_rows(self.X, self.shown), self.blueprint.encoding, name)

    def predict(self, varied: dict[str, Any], **options: Any) -> xr.DataArray:
        """Predict at these values of the varied columns."""
        frame = pd.DataFrame(varied | self.held)
        groups = {group.name: group.name for group in self.blueprint.groups}
        offset = self.held["offset"] if self.blueprint.has_offset else None
        request = make_request(frame, groups, offset=offset)
        return predict_rows(self.posterior, self.blueprint, request, random_seed=0, **options)

    def finish(self, ax: "Axes", entries: Entries) -> None:
        """Add the legend, and say what is held fixed."""
        add_legend(ax, entries, **BESIDE)
        fixed = _describe({name: v for name, v in self.held.items() if not _is_several(v)})
        rest = f" and {len(fixed) - 4} more" if len(fixed) > 4 else ""
        note = ", ".join(["prior"] * self.is_prior + ["group effects at zero"] * self.lacks_groups)
        if lines := [f"At {', '.join(fixed[:4])}{rest}"] * bool(fixed) + [note] * bool(note):
            ax.set_title(plain("\n".join(lines)), fontsize="small")


def _is_several(values: Any) -> bool:
    return pd.api.types.is_list_like(values)


def _describe(values: Mapping[str, Any]) -> list[str]:
    return [f"{name} = {_format(value)}" for name, value in values.items()]


def _format(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def _typical(X: Any, encoding: Encoding, name: str) -> Any:
    if name in encoding.levels:
        return X[name].value_counts().index[0]
    # A value that occurs, so that a 0/1 column is not held at a half.
    return float(np.quantile(column_values(X, encoding, name), 0.5, method="lower"))


def _outcomes(blueprint: Blueprint, table: Table) -> np.ndarray:
    """Return the training rows' outcome codes, or shares of successes."""
    trials = encode_numbers(table).get("trials")
    y = encode_outcomes(table, blueprint.outcomes, trials)
    return y if trials is None else y / np.where(trials > 0, trials, np.nan)
