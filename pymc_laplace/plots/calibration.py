"""Predicted probabilities against how often the classes occurred."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_laplace.data.columns import examples, to_codes
from pymc_laplace.data.containers import as_column
from pymc_laplace.plots.style import BESIDE, GREY, Entries, add_legend, colour, get_axes, line
from pymc_laplace.posterior.decide import as_probabilities
from pymc_laplace.posterior.marginals import interval_ends

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Data sets simulated for the band, and the most distinct predictions that are kept apart.
_REPLICATES = 1000
_BINS = 500


def plot_calibration(
    probabilities: xr.DataArray,
    y: Any,
    *,
    ci_prob: float = 0.9,
    random_seed: int | np.random.Generator | None = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw how often each class occurred against the probability that was predicted for it.

    The curve is an isotonic regression, as in `arviz.plot_ppc_pava`, but it needs no predictive
    draws, so it suits held-out and large data. Where it leaves the band, the predictions are off.

    Parameters
    ----------
    probabilities : xarray.DataArray
        From `predict_proba`, best for rows that the model was not fitted to.
    y : array
        Those rows' labels, in the same order.
    ci_prob : float, default 0.9
        At each probability, the band holds this share of the curves of calibrated predictions.
    random_seed : int or Generator, default 0
        For the simulation of the band.
    ax : matplotlib.axes.Axes, optional
        Where to draw, by default on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        With a curve for the second of two classes, or for each of more against the rest.
    """
    from matplotlib.patches import Patch

    ends, rng = interval_ends(ci_prob), np.random.default_rng(random_seed)
    probabilities = as_probabilities(probabilities).transpose(..., "class")
    classes, p = probabilities.get_index("class"), probabilities.to_numpy()
    codes = _read_labels(y, classes, p)
    ax = get_axes(ax, (6.8, 4.2))
    (diagonal,) = ax.plot([0, 1], [0, 1], color="black", linewidth=0.8)
    entries: Entries = [(diagonal, "calibrated")]
    drawn = range(len(classes)) if len(classes) > 2 else [1]
    for position, code in enumerate(drawn):
        x, curve, simulated = _reliability(p[:, code], codes == code, rng)
        band = np.quantile(simulated, ends, axis=0)
        ax.fill_between(x, *band, color=colour(position), alpha=0.15, linewidth=0)
        (artist,) = ax.plot(x, curve, marker="o" if len(x) < 20 else "", **line(position))
        entries.append((artist, f"class {classes[code]}"))
    shade = GREY if len(drawn) > 1 else colour(0)
    entries.append((Patch(color=shade, alpha=0.2, lw=0), f"{100 * ci_prob:g}% band if calibrated"))
    ax.set(xlabel="predicted probability", ylabel="observed frequency")
    add_legend(ax, entries, **BESIDE)
    return ax


def _read_labels(y: Any, classes: pd.Index, p: np.ndarray) -> np.ndarray:
    y = as_column(y, "y")
    if p.shape != (len(y), len(classes)) or len(classes) < 2 or not len(y):
        raise ValueError(
            f"probabilities has shape {p.shape} and y has {len(y)} labels. Pass the whole result "
            "of predict_proba, and one label for each of its rows."
        )
    if not ((p >= 0) & (p <= 1)).all():
        raise ValueError("probabilities has values outside 0 to 1. Pass predict_proba's result.")
    codes = to_codes(y, classes, "y")
    if (codes < 0).any():
        # Labels that are not numbers are text in a result.
        codes = to_codes(y.astype(str), classes.map(str), "y")
    if (codes < 0).any():
        raise ValueError(
            f"y has {examples(y[codes < 0].unique())}, but the classes are {examples(classes, 12)}."
        )
    return codes


def _reliability(
    p: np.ndarray, occurred: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return distinct predictions, the curve at them, and the curves of calibrated outcomes."""
    from scipy.optimize import isotonic_regression

    # Equal predictions are pooled, or the order of their rows would shape the curve.
    edges = np.unique(np.quantile(p, np.linspace(0, 1, _BINS), method="lower"))
    bins = np.searchsorted(edges, p)
    counts = np.bincount(bins)
    x = np.bincount(bins, p) / counts
    successes = [np.bincount(bins, occurred), *rng.binomial(counts, x, (_REPLICATES, len(x)))]
    curves = np.array([isotonic_regression(s / counts, weights=counts).x for s in successes])
    return x, curves[0], curves[1:]
