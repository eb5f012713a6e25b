"""Average the change in class probabilities over rows, under every draw, in bounded memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from pymc_laplace.data.blocks import map_blocks, row_blocks
from pymc_laplace.data.containers import Matrix
from pymc_laplace.data.table import Table
from pymc_laplace.models.blueprint import Blueprint
from pymc_laplace.models.scores import BATCH_SIZE, Scores, read_scores
from pymc_laplace.posterior.changes import Change
from pymc_laplace.posterior.expansion import expanded_effects
from pymc_laplace.posterior.marginals import SAMPLE_DIMS

# The central difference's step in a score, which has no units.
_NUDGE = 1e-4
# The most that a sample of the rows may move a draw, in posterior sd.
_SAMPLING_ERROR = 0.03

type Pair = tuple[np.ndarray, np.ndarray]


def average_effects(
    posterior: xr.Dataset,
    blueprint: Blueprint,
    table: Table,
    shares: np.ndarray,
    changes: list[Change],
    max_rows: int | None,
) -> np.ndarray:
    """Return each change's average effect, as (change, outcome, sample)."""
    # For the effects of unseen groups; the answer should not vary from call to call.
    rng = np.random.default_rng(0)
    scores = read_scores(posterior, blueprint, rng)
    everything = _Average(blueprint, scores, table, shares)
    # Group effects stay uncertain however many the rows, so a sample would widen the intervals.
    if max_rows is None or len(table) <= max_rows or blueprint.groups:
        return everything.effects(changes)
    expanded = expanded_effects(blueprint, scores, table, shares, changes, max_rows)
    if expanded is not None:
        return expanded

    # All rows at the posterior mean, and a sample of them for each draw's departure from it. The
    # sample's error is then a share, about 1/√max_rows, of the posterior sd and not of the effect.
    few = posterior.isel(chain=[0], draw=slice(None, None, -(-posterior.sizes["draw"] // 16)))
    trial = read_scores(few, blueprint, rng)
    chances = replace(everything, scores=trial).importance()
    centre = read_scores(posterior.mean(SAMPLE_DIMS, keepdims=True), blueprint, rng)
    at_centre, at_few = (replace(everything, scores=s).effects(changes) for s in (centre, trial))
    while max_rows < len(table):
        rows = _systematic_sample(chances, max_rows)
        weights = shares[rows] / np.minimum(chances[rows] * max_rows, 1)
        sample = _Average(blueprint, scores, table.take(rows), weights)
        offset = at_centre - replace(sample, scores=centre).effects(changes)
        error = replace(sample, scores=trial).effects(changes) + offset - at_few
        # Where the rows' effects nearly cancel, that share is larger, so it is measured.
        if (error.std(axis=-1) <= _SAMPLING_ERROR * at_few.std(axis=-1) + 1e-12).all():
            return sample.effects(changes) + offset
        max_rows *= 4
    return everything.effects(changes)


def _systematic_sample(chances: np.ndarray, size: int) -> np.ndarray:
    """Return rows evenly spaced along the sorted chances, and so all of chance over 1 / size."""
    order = np.argsort(chances, kind="stable")
    positions = np.searchsorted(np.cumsum(chances[order]), (np.arange(size) + 0.5) / size)
    return np.unique(order[positions])


@dataclass(frozen=True)
class _Average:
    """Some rows, their shares, and the draws under which to average over them."""

    blueprint: Blueprint
    scores: Scores
    table: Table
    shares: np.ndarray

    def effects(self, changes: list[Change]) -> np.ndarray:
        """Return the effects as (change, outcome, sample)."""
        encoding, scores = self.blueprint.encoding, self.scores
        is_linear = encoding.is_additive and not self.blueprint.link.is_generative
        linear = {c for c in changes if is_linear and c.ends is None}
        effects = np.zeros((len(changes), len(self.blueprint.classes), scores.constant.shape[1]))
        slopes = scores.slopes.reshape(-1, *scores.constant.shape)
        for batch in self._batches():
            # By the chain rule, one pass serves all the columns that are their own feature.
            gradient = batch._gradient() if linear else None
            for effect, change in zip(effects, changes, strict=True):
                if gradient is not None and change in linear:
                    slope = slopes[encoding.features.index(change.column)]
                    effect += np.einsum("cos,cs->os", gradient, slope)
                else:
                    effect += batch._difference(*change.encode(batch.table.X, encoding))
        return effects

    def importance(self) -> np.ndarray:
        """Return sampling chances that favour the rows with rare features or unsure predictions."""
        spreads = []
        for batch in self._batches():
            X = self.blueprint.encoding.encode(batch.table.X)
            scores, used = self.scores(X), X != 0
            rarity = used @ (X.shape[0] / np.maximum(np.ones(X.shape[0]) @ used, 1))
            sd = self.blueprint.link.probabilities(scores).std(axis=-1).sum(axis=1)
            spreads.append([np.ones(len(sd)), rarity, scores.var(axis=-1).sum(axis=1), sd])
        parts = [part / part.sum() for part in np.hstack(spreads) * self.shares if part.any()]
        return np.mean(parts, axis=0)

    def _batches(self) -> Iterator["_Average"]:
        width = max(len(self.blueprint.encoding.names), 16 * len(self.blueprint.classes))
        for rows in row_blocks(len(self.table), BATCH_SIZE // width):
            yield replace(self, table=self.table.take(rows), shares=self.shares[rows])

    def _difference(self, before: Matrix, after: Matrix, size: np.ndarray) -> np.ndarray:
        score = self.scores.on(self.table)
        return self._sum(lambda rows: (score(before, rows), score(after, rows)), size)

    def _gradient(self) -> np.ndarray:
        """Return the mean derivative of probabilities by scores, as (contrast, outcome, sample)."""
        X, score = self.blueprint.encoding.encode(self.table.X), self.scores.on(self.table)

        def along(nudge: np.ndarray) -> np.ndarray:
            def pair(rows: slice) -> Pair:
                scores = score(X, rows)
                return scores - nudge[:, None], scores + nudge[:, None]

            return self._sum(pair, 2 * _NUDGE)

        return np.stack([along(nudge) for nudge in _NUDGE * np.eye(len(self.scores.constant))])

    def _sum(self, pair: Callable[[slice], Pair], size: np.ndarray | float) -> np.ndarray:
        """Average the change in probability between a pair of scores, per `size`."""
        weights = self.shares / size

        def block_sum(rows: slice) -> np.ndarray:
            before, after = (self._total(scores, weights[rows]) for scores in pair(rows))
            return after - before

        blocks = self.scores.blocks(len(self.table))
        # A few blocks at a time, since each one's sum is as large as the draws.
        runs = (blocks[run] for run in row_blocks(len(blocks), 64))
        return np.sum([np.sum(map_blocks(block_sum, run, True), axis=0) for run in runs], axis=0)

    def _total(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the weighted sum of the rows' probabilities, as (outcome, sample)."""
        if scores.shape[1] > 1:
            return np.tensordot(weights, self.blueprint.link.probabilities(scores), axes=1)
        rarer, is_baseline = self.blueprint.link.rarer_probability(scores[:, 0])
        total = np.where(is_baseline, -weights, weights) @ rarer + weights @ is_baseline
        return np.stack([weights.sum() - total, total])
