"""A slice through the predictors: some columns vary, and the rest are held at typical values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_laplace.data.columns import examples, to_codes
from pymc_laplace.data.containers import take_rows
from pymc_laplace.models.blueprint import get_blueprint
from pymc_laplace.models.design import encode_numbers
from pymc_laplace.plots.style import BESIDE, Entries, add_legend, plain
from pymc_laplace.posterior.changes import column_values, read_rows, require_predictors
from pymc_laplace.posterior.predict import predict_proba

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# More observations than this only hide each other.
_MAX_POINTS = 1000


@dataclass(frozen=True)
class View:
    """The columns that a plot varies, the values of everything else, and the data to show."""

    model: pm.Model
    columns: list[str]
    held: dict[str, Any]  # the other predictors
    context: dict[str, Any]  # groups and offset
    X: Any
    shown: np.ndarray  # the rows to draw
    observed: np.ndarray | None  # their outcome codes, or shares of successes

    @classmethod
    def of(cls, model: Any, columns: Any, count: int, at: Mapping | None, X: Any) -> "View":
        """Check a plot's arguments, and choose the values that it holds fixed."""
        blueprint, at = get_blueprint(model), dict(at or {})
        model, encoding = pm.modelcontext(model), blueprint.encoding
        columns = encoding.columns if columns is None else columns
        columns = [columns] if isinstance(columns, str) else list(columns)
        if len(set(columns)) != count or len(columns) != count:
            raise ValueError(f"Name {count} of the columns {examples(encoding.columns, 12)}.")
        context: dict[str, Any] = {group.name: "(new group)" for group in blueprint.groups}
        require_predictors(encoding, columns)
        others = {*context, *["offset"] * blueprint.has_offset}
        require_predictors(encoding, [name for name in at if name not in others])
        # New rows give only ranges and typical values, so any group will do for them.
        given = () if X is None else (X, dict.fromkeys(context, 0), at.get("offset"))
        table, _ = read_rows(blueprint, *given)
        if blueprint.has_offset:
            context["offset"] = np.median(encode_numbers(table)["offset"])
        held = {
            name: at[name] if name in at else _typical(table.X, encoding, name)
            for name in encoding.columns
            if name not in columns
        }
        context = {name: at.get(name, value) for name, value in context.items()}
        shown = np.sort(np.random.default_rng(0).permutation(len(table))[:_MAX_POINTS])
        observed = None if X is not None else _outcomes(model, table)
        return cls(
            model,
            columns,
            held,
            context,
            table.X,
            shown,
            None if observed is None else observed[shown],
        )

    def grid(self, name: str, limits: tuple[float, float] | None, size: int) -> np.ndarray:
        """Span a numeric column."""
        encoding = get_blueprint(self.model).encoding
        if name in encoding.levels:
            raise ValueError(f"Column {name!r} is categorical. Fix its level with at=.")
        values = column_values(self.X, encoding, name)
        low, high = (values.min(), values.max()) if limits is None else limits
        if not low < high:
            raise ValueError(f"Column {name!r} has no range to draw: {low} to {high}.")
        return np.linspace(low, high, size)

    def points(self, name: str) -> np.ndarray:
        """Return a column in the rows to draw."""
        encoding = get_blueprint(self.model).encoding
        return column_values(take_rows(self.X, self.shown), encoding, name)

    def predict(self, idata: xr.DataTree, varied: dict[str, Any], **options: Any) -> xr.DataArray:
        """Predict at these values of the varied columns."""
        blueprint, frame = get_blueprint(self.model), pd.DataFrame(varied | self.held)
        groups = {g.name: pd.Series(self.context[g.name], frame.index) for g in blueprint.groups}
        offset = self.context.get("offset")
        return predict_proba(
            idata, frame, model=self.model, groups=groups, offset=offset, random_seed=0, **options
        )

    def finish(self, ax: "Axes", entries: Entries) -> None:
        """Add the legend, and say what is held fixed."""
        add_legend(ax, entries, **BESIDE)
        fixed = [f"{name} = {_format(value)}" for name, value in (self.held | self.context).items()]
        if fixed:
            rest = f" and {len(fixed) - 4} more" if len(fixed) > 4 else ""
            ax.set_title(plain(f"At {', '.join(fixed[:4])}{rest}"), fontsize="small")


def _format(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def _typical(X: Any, encoding: Any, name: str) -> Any:
    if name in encoding.levels:
        return X[name].value_counts().index[0]
    # A value that occurs, so that a 0/1 column is not held at a half.
    return float(np.quantile(column_values(X, encoding, name), 0.5, method="lower"))


def _outcomes(model: pm.Model, table: Any) -> np.ndarray | None:
    """Return the training rows' outcome codes, or shares of successes, if they are to hand."""
    trials = encode_numbers(table).get("trials")
    if trials is None and "y" in table.arguments:
        return to_codes(table.arguments["y"], get_blueprint(model).outcomes, "y")
    # A formula's response is kept only in the model, where pm.set_data may have replaced it.
    if "y_data" not in model.named_vars or len(y := model["y_data"].get_value()) != len(table):
        return None
    return y if trials is None else y / np.where(trials > 0, trials, np.nan)
