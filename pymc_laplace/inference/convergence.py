"""Judge whether the draws of many short chains are enough."""

import numpy as np
from scipy.special import erfc

# Of 4,000 draws, the chance that some mean is off by this many sd must be this small.
_MARGIN, _RISK = 0.08, 0.003


def effective_size(draws: np.ndarray) -> np.ndarray:
    """Estimate the ESS of each row of a (quantity, time, walker) array.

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
    return np.where(variance > 0, length * count / time, 0)


def effective_shares(draws: np.ndarray) -> np.ndarray:
    """Return the ESS per draw of each row, and of its square, with outliers reined in."""
    sizes = []
    for block in np.array_split(draws, 1 + len(draws) // 64):
        block = block - block.mean(axis=(1, 2), keepdims=True)
        block = np.clip(block / np.abs(block).mean(axis=(1, 2), keepdims=True), -5, 5)
        sizes.append([effective_size(block), effective_size(block**2)])
    return np.hstack(sizes) / draws[0].size


def shortfall(shares: np.ndarray, goal: float, patient: bool) -> float:
    """Return the factor by which `effective_shares` must grow; at most 1 when they suffice.

    All must reach the `goal`, or, unless `patient`, just so much that a visible Monte Carlo error
    in any of them is unlikely. That asks less where only a few coordinates are slow.
    """
    # An sd is estimated more precisely than a mean, for the same ESS.
    worst = np.maximum(np.minimum(shares[0], 1.5 * shares[1]), 1e-9)
    factor = goal / worst.min()
    if patient:
        return factor
    trials = np.geomspace(1, 3, 12)
    safe = erfc(_MARGIN * np.sqrt(2000 * worst * trials[:, None])).sum(axis=1) < _RISK
    return trials[safe].min(initial=factor)
