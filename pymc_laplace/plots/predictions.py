"""What a classifier predicts along one predictor, and decides over two."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_laplace.data.blocks import row_blocks
from pymc_laplace.plots.style import GREY, Entries, colour, get_axes, line, marker, plain
from pymc_laplace.plots.view import View
from pymc_laplace.posterior.decide import decide
from pymc_laplace.posterior.marginals import interval_ends

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Decision regions: the grid's side, and enough draws to place a share near 0.95 to about 0.01.
_SIDE = 160
_REGION_DRAWS = 400
_PRIOR_CURVES = 20


def plot_probability(
    idata: xr.DataTree,
    column: str | None = None,
    *,
    model: pm.Model | None = None,
    at: Mapping[str, Any] | None = None,
    X: Any = None,
    limits: tuple[float, float] | None = None,
    ci_prob: float = 0.9,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the class probabilities along one predictor, with their credible intervals.

    Parameters
    ----------
    idata : xarray.DataTree
        A fit of the model, by `laplace_fit` or `pymc.sample`, or `pymc.sample_prior_predictive`'s
        draws.
    column : str, optional
        A numeric or categorical column of the data. Not needed if the model has only one.
    model : pymc.Model, optional
        As in `predict_proba`. It is needed for the training rows.
    at : dict, optional
        Values for other columns, grouping factors or ``"offset"``. By default a number is at its
        median, a category at its most common level, and group effects at zero. A list of values
        gives a curve for each.
    X : array or data frame, optional
        Rows that give the ranges and medians, in place of the training rows. Needed with Dask,
        or with no `model`.
    limits : (float, float), optional
        The range of a numeric column, by default that of the data.
    ci_prob : float, default 0.9
        The mass of the equal-tailed interval.
    ax : matplotlib.axes.Axes, optional
        Where to draw, by default on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    view = View.of(idata, model, None if column is None else [column], 1, at, X)
    (column,), blueprint = view.columns, view.blueprint
    levels = blueprint.encoding.levels.get(column)
    grid = view.grid(column, limits, 200) if levels is None else levels.to_numpy()
    is_binary = len(blueprint.classes) == 2
    classes = blueprint.outcomes[1:] if is_binary else blueprint.classes
    cases = [(name, case.predict({column: grid}, ci_prob=ci_prob)) for name, case in view.cases()]
    ax = get_axes(ax, (7.4, 4.2))
    entries: Entries = []
    for position, ((number, (name, p)), (code, label)) in enumerate(
        product(enumerate(cases), enumerate(classes))
    ):
        one = p.isel({"class": blueprint.classes.get_loc(label)})
        # Of several classes in several cases, colour tells the class and form the case.
        shade, form = number if is_binary else code, number if name else code
        if levels is None:
            (artist,) = ax.plot(grid, one, **line(form, shade))
            ax.fill_between(grid, one.lower, one.upper, color=colour(shade), alpha=0.2, lw=0)
        else:
            x = np.arange(len(grid)) + 0.4 * ((position + 0.5) / (len(classes) * len(cases)) - 0.5)
            (artist,) = ax.plot(x, one, linestyle="", **marker(form, shade))
            ax.vlines(x, one.lower, one.upper, color=colour(shade))
        if is_binary:
            entries.append((artist, name or f"{'prior' if view.is_prior else 'posterior'} mean"))
        else:
            entries.append((artist, f"{label}, {name}" if name else label))
    if levels is not None:
        ax.set_xticks(range(len(grid)), [plain(level) for level in levels])
        ax.set_xlim(-0.5, len(grid) - 0.5)
    elif is_binary and view.is_prior and len(cases) == 1:
        # A prior's band is often the whole axis, and says nothing of the curves' shapes.
        few = view.cases()[0][1].predict({column: grid}, return_draws=True)[0, :_PRIOR_CURVES]
        curves = few.isel({"class": blueprint.classes.get_loc(classes[0])}).to_numpy()
        entries.append((ax.plot(grid, curves.T, color=GREY, linewidth=0.7)[0], "draws"))
    elif is_binary and view.observed is not None:
        x, y = view.points(column), view.observed
        dots = ax.scatter(x, y, s=18, color="black", alpha=np.clip(50 / len(x), 0.1, 0.4), lw=0)
        ax.set_xlim(grid[0] - 0.02 * np.ptp(grid), grid[-1] + 0.02 * np.ptp(grid))
        entries.append((dots, "observed"))
    subject = f"P(class {classes[0]})" if is_binary else "probability"
    ax.set(xlabel=plain(column), ylabel=plain(f"{subject}, with {100 * ci_prob:g}% interval"))
    view.finish(ax, entries)
    return ax


def plot_decision_regions(
    idata: xr.DataTree,
    columns: Sequence[str] | None = None,
    *,
    model: pm.Model | None = None,
    loss: Any = None,
    at: Mapping[str, Any] | None = None,
    X: Any = None,
    ci_prob: float = 0.9,
    ax: "Axes | None" = None,
) -> "Axes":
    """Colour the plane of two predictors by the best action, faintly where that is in doubt.

    Parameters
    ----------
    idata, model, at, X, ax
        As in `plot_probability`.
    columns : (str, str), optional
        Two numeric columns of the data. Not needed if the model has only two.
    loss : DataFrame, dict or array, optional
        As in `decide`. By default the action is the most probable class.
    ci_prob : float, default 0.9
        The faint band is the boundary's credible interval of this mass: there, over
        (1 − `ci_prob`) / 2 of the posterior draws favour another action.

    Returns
    -------
    matplotlib.axes.Axes
    """
    from matplotlib.patches import Patch

    threshold = interval_ends(ci_prob)[1]
    view = View.of(idata, model, columns, 2, at, X)
    if len(cases := view.cases()) > 1:
        raise ValueError("Regions cannot be overlaid. Give one value for each name in at=.")
    view, blueprint = cases[0][1], view.blueprint
    x, y = np.meshgrid(*(view.grid(name, None, _SIDE) for name in view.columns))
    best, agreement = _decide_on_grid(view, x.ravel(), y.ravel(), loss)
    ax = get_axes(ax, (7.4, 4.2))
    entries: Entries = []
    classes = blueprint.classes.tolist()
    # An action that is a class has that class's colour.
    actions = list(dict.fromkeys(best.tolist()))
    order = classes + [action for action in actions if action not in classes]
    for action in sorted(actions, key=order.index):
        shade, region = colour(order.index(action)), (best == action).reshape(x.shape)
        sure = region & (agreement.reshape(x.shape) >= threshold)
        _draw_region(ax, x, y, region, sure, shade, action)
        entries.append((Patch(color=shade, alpha=0.33, linewidth=0), f"choose {action}"))
    entries.append((Patch(color=GREY, alpha=0.15, lw=0), f"faint: {100 * ci_prob:g}% band"))
    if view.observed is not None:
        points = np.array([view.points(name) for name in view.columns])
        for position, code in enumerate(blueprint.outcomes.get_indexer(blueprint.classes)):
            # With trials, a row is drawn as its more frequent outcome.
            xs, ys = points[:, np.round(view.observed) == code]
            dots = ax.scatter(xs, ys, s=22, edgecolors="white", linewidths=0.4, **marker(position))
            dots.set_clip_on(False)
            entries.append((dots, f"observed {classes[position]}"))
    ax.set(xlabel=plain(view.columns[0]), ylabel=plain(view.columns[1]))
    view.finish(ax, entries)
    return ax


def _draw_region(
    ax: "Axes", x: np.ndarray, y: np.ndarray, region: Any, sure: Any, shade: str, action: Any
) -> None:
    from scipy import ndimage

    # Blurred, so that the outlines do not follow the grid's steps.
    outline, core = (ndimage.gaussian_filter(mask * 1.0, 1.2) for mask in (region, sure))
    ax.contourf(x, y, outline, [0.5, 2], colors=[shade], alpha=0.14)
    ax.contourf(x, y, core, [0.5, 2], colors=[shade], alpha=0.25)
    if outline.min() < 0.5 < outline.max():
        ax.contour(x, y, outline, [0.5], colors="#444444", linewidths=0.7)
    # Named in place, where there is room, so that colour is not the only cue.
    depth = ndimage.distance_transform_edt(np.pad(region, 1))[1:-1, 1:-1]
    if depth.max() > _SIDE / 16:
        middle = depth.argmax()
        box = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "boxstyle": "round,pad=0.2"}
        ax.text(x.flat[middle], y.flat[middle], plain(action), ha="center", va="center", bbox=box)


def _decide_on_grid(
    view: View, x: np.ndarray, y: np.ndarray, loss: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's best action, and the share of draws under which it is best."""
    posterior = view.posterior
    step = max(posterior.sizes["chain"] * posterior.sizes["draw"] // _REGION_DRAWS, 1)
    thinned = replace(view, posterior=posterior.isel(draw=slice(None, None, step)))
    best, agreement = [], []
    for rows in row_blocks(len(x), 2048):
        varied = dict(zip(view.columns, (x[rows], y[rows]), strict=True))
        p = thinned.predict(varied, return_draws=True)
        best.append(decide(p, loss)["action"].to_numpy())
        # Under these names `decide` does not average the draws.
        each = decide(p.rename(chain="run", draw="step"), loss)["action"]
        agreement.append((each.transpose(..., "observation").values == best[-1]).mean(axis=(0, 1)))
    return np.concatenate(best), np.concatenate(agreement)
