"""The one rule that judges every stage, and what chains give it to judge."""

from typing import Any

import numpy as np
from scipy.special import erfc

from pymc_laplace.inference import settings


def shortfall(shares: Any = 1.0, bias: float = 0.0) -> float:
    """Return the factor by which a stage's effort must grow; at most 1 when it is accurate.

    `shares` are effective sample sizes per draw, one for each quantity, and `bias` is the error
    that no number of draws removes, in the worst direction. Together they must make it unlikely
    that any quantity is past the limit.
    """
    if not bias <= settings.BIAS:
        return np.inf
    shares = np.maximum(np.nan_to_num(np.ravel(shares)), settings.ROUNDING)
    factors = np.geomspace(0.5, 1, 15) * settings.ENOUGH_SHARE / shares.min()
    errors = (settings.DRAWS * shares * factors[:, None]) ** -0.5
    risks = erfc((settings.LIMIT - settings.BIAS / 2) / errors / np.sqrt(2)).sum(axis=1)
    return float(factors[risks < settings.RISK].min(initial=factors[-1]))


def autocorrelation_time(draws: np.ndarray) -> np.ndarray:
    """Estimate the draws per effective one for each row of a (quantity, time, chain) array.

    ArviZ's estimator takes one quantity at a time and needs long chains. Here autocorrelations
    are averaged over many short ones, about their common mean, so that chains that disagree or
    drift count as correlated.
    """
    _, length, count = draws.shape
    centred = draws - draws.mean(axis=(1, 2), keepdims=True)
    variance = np.einsum("qtw,qtw->q", centred, centred)
    time, open_rows = np.ones(len(draws)), np.arange(len(draws))
    for lag in range(1, length):
        correlation = np.einsum("qtw,qtw->q", centred[:, lag:], centred[:, :-lag])
        correlation /= variance[open_rows]
        real = correlation > (0 if lag == 1 else 2 / np.sqrt(length * count))
        time[open_rows[real]] += 2 * correlation[real]
        open_rows, centred = open_rows[real], centred[real]
        if not open_rows.size:
            break
    return np.where(variance > 0, time, np.inf)


def _standardised(draws: np.ndarray) -> np.ndarray:
    """Centre and scale each row, and clip it, so that a power-law tail leaves it a variance."""
    draws = draws - draws.mean(axis=(1, 2), keepdims=True)
    draws /= np.abs(draws).mean(axis=(1, 2), keepdims=True)
    return np.clip(np.nan_to_num(draws, copy=False), -5, 5, out=draws)


def chain_diagnostics(draws: np.ndarray) -> tuple[np.ndarray, float]:
    """Return effective shares and the nested R-hat of a (coordinate, time, chain) array.

    The shares are those of each coordinate's mean or sd, whichever is less, then of the
    coordinates' sum, then of the combination in which the chains differ most. R-hat compares
    the halves of four groups of chains (Margossian and others, 2024).
    """
    half, length = draws.shape[2] // 2, draws.shape[1] // 2
    blocks = np.array_split(draws, min(len(draws), 1 + draws.size // settings.IN_CACHE // 4))
    # Half the chains choose the combination and the others judge it, or noise would pass for it.
    means = np.vstack([_standardised(block[..., :half]).mean(axis=1) for block in blocks])
    slowest = means @ np.linalg.eigh(means.T @ means)[1][:, -1]
    times, r_hat, combined, start = [], 1.0, np.zeros((2, *draws.shape[1:])), 0

    def time_of(rows: np.ndarray) -> np.ndarray:
        # An sd is estimated more precisely than a mean, for the same effective size.
        return np.maximum(autocorrelation_time(rows), autocorrelation_time(rows**2) / 1.5)

    for block in map(_standardised, blocks):
        times.append(time_of(block))
        weights = np.stack([np.ones(len(block)), slowest[start : start + len(block)]])
        combined, start = combined + np.tensordot(weights, block, 1), start + len(block)
        groups = block[:, : 2 * length, : half // 2 * 4].reshape(len(block), 2, length, 4, -1)
        between = groups.mean(axis=(2, 4)).var(axis=(1, 2), ddof=1)
        r_hat = max(r_hat, np.sqrt(1 + between / groups.var(axis=(2, 4)).mean(axis=(1, 2))).max())
    times += [time_of(_standardised(rows)) for rows in (combined[:1], combined[1:, :, half:])]
    return 1 / np.concatenate(times), float(r_hat)
