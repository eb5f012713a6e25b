"""Exact marginals by quadrature, and how far draws are from them."""

from dataclasses import dataclass

import numpy as np
from scipy import special

LIMITS = np.array([0.1, 0.1, 0.25])
# Grid points this far below the top add nothing to a variance.
_DEPTH = 30


@dataclass
class Exact:
    """A scalar's posterior: a mixture of normals at `means`, or of points if `sds` is 0."""

    weights: np.ndarray
    means: np.ndarray
    sds: np.ndarray | float = 0.0

    def draw(self, shape, rng):
        weights, means, sds = (
            a.ravel() for a in np.broadcast_arrays(self.weights, self.means, self.sds)
        )
        marks = (np.arange(np.prod(shape)) + 0.5) / np.prod(shape)
        at = np.searchsorted(np.cumsum(weights) / weights.sum(), marks).clip(max=len(weights) - 1)
        return rng.permutation(means[at] + sds[at] * rng.standard_normal(len(at))).reshape(shape)

    def score(self, draws):
        """Return the errors of the mean, the sd and the tails, each over its limit.

        A limit is widened to what 1,000 exact draws would give (their 99th percentile).
        """
        weights, means = np.broadcast_arrays(self.weights, self.means)
        mean = (weights * means).sum()
        sd = np.sqrt((weights * ((means - mean) ** 2 + np.square(self.sds))).sum())
        exact = self.draw((200, 1000), np.random.default_rng(0))
        ends = np.quantile(exact, [0.05, 0.95])

        def errors(x):
            tails = np.abs(np.quantile(x, [0.05, 0.95], axis=-1).T - ends).max(axis=-1)
            return (
                np.array([np.abs(x.mean(axis=-1) - mean), np.abs(x.std(axis=-1) - sd), tails]) / sd
            )

        return errors(draws.ravel()) / np.maximum(LIMITS, np.quantile(errors(exact), 0.99, axis=1))


def quadrature(log_density, ranges, first, then):
    """Return a grid's axes and weights. The grid is refined wherever there is mass or variance.

    `log_density` takes broadcastable axes. They start with `first` even cells each, which three
    rounds replace by `then` that are dense where the marginal, or its root, is high.
    """
    edges = [np.linspace(*ends, count + 1) for ends, count in zip(ranges, first, strict=True)]
    for turn in range(4):
        axes = np.meshgrid(*((e[1:] + e[:-1]) / 2 for e in edges), indexing="ij", sparse=True)
        widths = np.meshgrid(*map(np.diff, edges), indexing="ij", sparse=True)
        with np.errstate(all="ignore"):
            logs = np.nan_to_num(log_density(*axes), nan=-np.inf) + sum(map(np.log, widths))
        if turn == 3:
            return axes, special.softmax(logs)
        for axis, count in enumerate(then):
            others = tuple(i for i in range(len(edges)) if i != axis)
            width = np.diff(edges[axis])
            height = (
                special.logsumexp(logs, axis=others) - np.log(width)
                if others
                else logs - np.log(width)
            )
            # A coarse cell can miss a peak in its neighbour.
            padded = np.pad(height - height.max(), 1, mode="edge")
            height = np.max([padded[:-2], padded[1:-1], padded[2:]], axis=0)
            parts = [width * np.exp(height / 3), width * (height > -_DEPTH), width / 5]
            need = np.r_[
                0, np.cumsum(sum(w * p / p.sum() for w, p in zip((3, 1, 0.3), parts, strict=True)))
            ]
            edges[axis] = np.interp(np.linspace(0, need[-1], count + 1), need, edges[axis])
