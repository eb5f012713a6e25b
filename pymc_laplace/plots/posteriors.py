"""Fits drawn over a reference posterior: one parameter at a time, or a pair."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pymc_laplace.data.columns import examples
from pymc_laplace.plots.style import GREY, add_legend, get_axes, line, plain
from pymc_laplace.posterior.marginals import line_up

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The share of draws left outside a panel on each side, so that heavy tails do not squash it.
_TAIL = 0.003
# More draws than this add nothing to a scatter or to its contours.
_MAX_POINTS = 4000


def plot_comparison(
    fits: Mapping[str, xr.DataTree],
    reference: xr.DataTree,
    *,
    var_names: Sequence[str] | None = None,
    reference_label: str = "reference",
    max_subplots: int = 12,
    col_wrap: int = 3,
) -> "Figure":
    """Overlay the fits' marginal densities on a reference's, one panel for each parameter.

    Parameters
    ----------
    fits, reference, var_names
        As in `compare_posteriors`. The numbers of chains and draws may differ.
    reference_label : str
        The reference's name in the legend.
    max_subplots : int, default 12
        Of more parameters, those where a fit is furthest from the reference are shown, and a
        title says so. Constants are never shown.
    col_wrap : int, default 3
        The most panels in a row.

    Returns
    -------
    matplotlib.figure.Figure
    """
    from matplotlib import pyplot

    if min(max_subplots, col_wrap) < 1:
        raise ValueError("max_subplots and col_wrap must each be at least 1.")
    marginals = line_up(fits, reference, var_names)
    distance = np.max([marginals.distance(name) for name in fits], axis=0)
    varying = np.flatnonzero(~np.isnan(distance))
    if not len(varying):
        raise ValueError(f"{examples(marginals.labels)} is constant. Choose other var_names.")
    shown = np.sort(varying[np.argsort(-distance[varying])[:max_subplots]])
    rows = -(-len(shown) // col_wrap)
    columns = -(-len(shown) // rows)
    figure = pyplot.figure(figsize=(max(3.3 * columns, 5), 2.3 * rows + 0.6), layout="constrained")
    panels = figure.add_gridspec(rows, columns, wspace=0.08)
    for panel, parameter in enumerate(shown):
        ax = figure.add_subplot(panels[panel])
        samples = [draws[parameter] for draws in (marginals.pooled, *marginals.fits.values())]
        artists = _draw_densities(ax, samples)
        ax.set(xlabel=plain(marginals.labels[parameter]), yticks=[])
        ax.set_ylabel("" if panel % columns else "density")
        ax.spines[["top", "right", "left"]].set_visible(False)
        ax.locator_params(axis="x", nbins=5)
    entries = list(zip(artists, [reference_label, *fits], strict=True))
    add_legend(figure, entries, loc="outside lower center", ncols=min(len(entries), 4))
    if len(shown) < len(varying):
        figure.suptitle(f"The {len(shown)} of {len(varying)} parameters that differ most")
    return figure


def plot_contours(
    fits: Mapping[str, xr.DataTree],
    reference: xr.DataTree,
    *,
    var_names: Sequence[str] | None = None,
    hdi_probs: Sequence[float] = (0.5, 0.9),
    reference_label: str = "reference",
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw each fit's contours over a reference's draws, for a pair of parameters.

    A ``"normal"`` or ``"student_t"`` fit has its exact ellipses where the pair is untransformed.
    Other contours come from a kernel density estimate of the draws.

    Parameters
    ----------
    fits, reference
        As in `compare_posteriors`.
    var_names : list of str, optional
        Two scalars, such as ``["beta[age]", "sigma"]``. Not needed if the model has only two.
    hdi_probs : list of float, default (0.5, 0.9)
        The mass inside each contour.
    reference_label : str
        The reference's name in the legend.
    ax : matplotlib.axes.Axes, optional
        Where to draw, by default on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    from matplotlib.lines import Line2D

    marginals = line_up(fits, reference, var_names)
    labels, masses = marginals.labels, np.unique(hdi_probs)
    if len(labels) != 2 or np.isnan(marginals.sd).any():
        raise ValueError(
            f"Contours need two parameters that vary, but there are {examples(labels, 12)}. "
            "Name two in var_names=."
        )
    if not (masses.size and masses[0] > 0 and masses[-1] < 1):
        raise ValueError(f"hdi_probs is {hdi_probs!r}; use numbers between 0 and 1.")
    ax = get_axes(ax)
    x, y = _thin(marginals.pooled)
    ax.scatter(x, y, s=5, color=GREY, alpha=0.4, linewidths=0, rasterized=True)
    entries = [(Line2D([], [], color=GREY, marker=".", linestyle=""), reference_label)]
    for position, (name, draws) in enumerate(marginals.fits.items()):
        curves = _ellipses(fits[name], labels, masses) or _contours(_thin(draws), masses, name)
        artists = [ax.plot(*curve, **line(position))[0] for curve in curves]
        entries.append((artists[0], name))
    ax.set(xlabel=plain(labels[0]), ylabel=plain(labels[1]))
    add_legend(ax, entries, title=f"Contours: {', '.join(f'{100 * m:g}%' for m in masses)}")
    return ax


def _draw_densities(ax: "Axes", samples: list[np.ndarray]) -> list[Any]:
    """Shade the first sample's density, and draw the others' as lines."""
    from arviz_stats.base import array_stats

    ends = np.array([np.quantile(sample, [_TAIL, 1 - _TAIL]) for sample in samples])
    low, high = ends[:, 0].min(), ends[:, 1].max()
    margin = (high - low) / 4
    artists: list[Any] = []
    for position, sample in enumerate(samples):
        # Far outliers would leave the estimate's fixed grid too coarse in the bulk.
        near = sample[(sample >= low - margin) & (sample <= high + margin)]
        if np.ptp(near) == 0:
            artists.append(ax.axvline(near[0], **line(position - 1)))
            continue
        # A smooth rule, as ArviZ's default takes the repeats in resampled draws for detail.
        grid, density, _ = array_stats.kde(near, bw="silverman", bw_fct=1.3)
        density = density * len(near) / len(sample)
        if position == 0:
            artists.append(ax.fill_between(grid, density, color=GREY, alpha=0.45, linewidth=0))
        else:
            artists += ax.plot(grid, density, **line(position - 1))
    ax.set_ylim(bottom=0)
    if low < high:
        ax.set_xlim(low, high)
    return artists


def _thin(draws: np.ndarray) -> np.ndarray:
    return draws[:, :: -(-draws.shape[1] // _MAX_POINTS)]


def _ellipses(result: Any, labels: list[str], masses: np.ndarray) -> list[np.ndarray]:
    """Return a textbook approximation's exact contours, or none for any other result."""
    from scipy import stats

    fit = getattr(result, "children", {}).get("fit")
    if fit is None or fit.attrs.get("approximation") not in ("normal", "student_t"):
        return []
    # A transformed variable has another name there, such as sigma_log__.
    if not set(labels) <= set(fit["rows"].values.tolist()):
        return []
    nu = fit.attrs.get("nu")
    squares = stats.chi2.ppf(masses, 2) if nu is None else 2 * stats.f.ppf(masses, 2, nu)
    centre = fit["mean_vector"].sel(rows=labels).to_numpy()[:, None]
    root = np.linalg.cholesky(fit["covariance_matrix"].sel(rows=labels, columns=labels).to_numpy())
    angles = np.linspace(0, 2 * np.pi, 200)
    return [centre + root @ [np.cos(angles), np.sin(angles)] * r for r in np.sqrt(squares)]


def _contours(draws: np.ndarray, masses: np.ndarray, name: Any) -> list[np.ndarray]:
    """Return the outlines of the densest regions that hold these shares of the draws."""
    from contourpy import contour_generator
    from scipy import stats

    try:
        root = np.linalg.cholesky(np.cov(draws))
    except np.linalg.LinAlgError:
        raise ValueError(f"The draws of {name!r} lie on a line. Choose other var_names.") from None
    # Whitened, so that a square grid resolves a narrow ridge.
    white = np.linalg.solve(root, draws)
    density = stats.gaussian_kde(white, bw_method=1.3 * white.shape[1] ** (-1 / 6))
    low, high = np.quantile(white, [0.001, 0.999], axis=1)
    x, y = np.meshgrid(*np.linspace(low - 1, high + 1, 70).T)
    generator = contour_generator(x, y, density([x.ravel(), y.ravel()]).reshape(x.shape))
    levels = np.quantile(density(white), 1 - masses)
    return [root @ np.asarray(curve).T for level in levels for curve in generator.lines(level)]
