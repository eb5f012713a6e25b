"""Turn rows into class probabilities, a block at a time."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pymc_laplace.data.blocks import map_blocks, row_blocks
from pymc_laplace.data.containers import Matrix
from pymc_laplace.data.moments import require_finite_matrix
from pymc_laplace.data.table import Request, Table, read_table
from pymc_laplace.models.blueprint import Blueprint
from pymc_laplace.models.design import encode_numbers
from pymc_laplace.models.scores import BATCH_SIZE, Scores
from pymc_laplace.posterior.narrow import TOLERANCE, ScoreMoments, Skewness, sorted_quantiles

# So many rows' few numbers stay in cache.
_NARROW_BLOCK = 2**13


@dataclass(frozen=True)
class Predictor:
    """Maps rows to (row, class, summary): the mean or the draws, then any interval's two ends."""

    blueprint: Blueprint
    scores: Scores
    ends: list[float] | None = None  # the interval's, as probabilities
    return_draws: bool = False

    @property
    def row_shape(self) -> tuple[int, int]:
        """The shape of one row's result."""
        centre = self.scores.constant.shape[1] if self.return_draws else 1
        return len(self.blueprint.classes), centre + 2 * (self.ends is not None)

    def __call__(self, request: Request, threads: bool = False) -> np.ndarray:
        """Predict in-memory rows, never holding more than a block of rows by draws."""
        table, encoding = read_table(request), self.blueprint.encoding
        result = np.empty((len(table), *self.row_shape))
        moments = None
        if not self.return_draws and (self.ends is None or len(self.blueprint.classes) == 2):
            moments = ScoreMoments.of(self.scores, self.blueprint.link, len(table))
        for rows in row_blocks(len(table), BATCH_SIZE // max(len(encoding.names), 16)):
            batch = table.take(rows)
            X = encoding.encode(batch.X)
            require_finite_matrix(X, encoding.names, table.index[rows])
            if moments is None:
                left = np.arange(len(batch))
            elif len(self.blueprint.classes) == 2:
                left = self._predict_two(moments, batch, X, result[rows], threads)
            else:
                left = self._predict_several(moments, batch, X, result[rows], threads)
            self._predict_exactly(batch, X, left, result[rows], threads)
        return result

    @property
    def _order(self) -> np.ndarray:
        """The position among the outcomes, which start with the baseline, of each class."""
        return self.blueprint.outcomes.get_indexer(self.blueprint.classes)

    def _predict_exactly(
        self, table: Table, X: Matrix, rows: np.ndarray, out: np.ndarray, threads: bool
    ) -> None:
        score, order = self.scores.on(table), self._order

        def predict_block(block: slice) -> None:
            out[rows[block]] = self._probabilities(score(X, rows[block]))[:, order]

        map_blocks(predict_block, self.scores.blocks(len(rows)), threads)

    def _predict_two(
        self, moments: ScoreMoments, table: Table, X: Matrix, out: np.ndarray, threads: bool
    ) -> np.ndarray:
        """Predict the narrow rows of two classes, and return the other rows."""
        cdf, offset = self.blueprint.link.curve.cdf, encode_numbers(table).get("offset")
        baseline, other = self._order
        doubt = 0.0 if self.ends is None else moments.quantile_error(X, self.ends)
        skewness = Skewness.of(moments, self.blueprint.link, X)

        def predict_block(rows: slice) -> np.ndarray:
            centre, sd = moments.centre_and_sd(X[rows])
            centre += 0 if offset is None else offset[rows]
            is_narrow = sd <= moments.limit
            for position, score in ((other, centre), (baseline, -centre)):
                out[rows, position, 0] = (cdf(score - sd) + cdf(score + sd)) / 2
            is_done = is_narrow.copy()
            if skewness and len(wider := np.flatnonzero(~is_narrow & (sd <= skewness.limit))):
                nodes, weights = skewness.quadrature(X[rows.start + wider], sd[wider])
                scores = centre[wider] + np.outer(nodes, sd[wider])
                out[rows.start + wider, baseline, 0] = (weights * cdf(-scores)).sum(axis=0)
                out[rows.start + wider, other, 0] = (weights * cdf(scores)).sum(axis=0)
                is_done[wider] = (weights > 0).all(axis=0)
            if self.ends is not None:
                ends = centre + np.outer(special.ndtri(self.ends), sd)
                errors = (cdf(ends + doubt * sd) - cdf(ends - doubt * sd)).max(axis=0) / 2
                unsure = np.flatnonzero(is_done & (~is_narrow | (errors > TOLERANCE)))
                for part in (unsure[block] for block in self.scores.blocks(len(unsure))):
                    exact = moments.exact_ends(X[rows.start + part], self.ends)
                    ends[:, part] = centre[part] + exact.T
                out[rows, baseline, 1:] = cdf(-ends[::-1]).T
                out[rows, other, 1:] = cdf(ends).T
            return rows.start + np.flatnonzero(~is_done)

        blocks = row_blocks(len(table), _NARROW_BLOCK)
        return np.concatenate(map_blocks(predict_block, blocks, threads))

    def _predict_several(
        self, moments: ScoreMoments, table: Table, X: Matrix, out: np.ndarray, threads: bool
    ) -> np.ndarray:
        """Predict the narrow rows of three or more classes, and return the other rows."""
        few = moments.few_draws()
        score, order = few.on(table), self._order

        def predict_block(rows: slice) -> np.ndarray:
            scores = score(X, rows)
            first, second = np.split(scores, 2, axis=-1)
            steps = first - second
            variance = np.einsum("rcs,rcs->rc", steps, steps).max(axis=1) / (4 * steps.shape[-1])
            out[rows, :, 0] = self.blueprint.link.probabilities(scores).mean(axis=-1)[:, order]
            return rows.start + np.flatnonzero(~(variance <= moments.limit**2))

        return np.concatenate(map_blocks(predict_block, few.blocks(len(table)), threads))

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        if scores.shape[1] > 1:
            return self._summarise(self.blueprint.link.probabilities(scores))
        draws, is_baseline = self.blueprint.link.rarer_probability(scores[:, 0])
        rarer = self._summarise(draws)
        other = 1 - rarer
        if self.ends is not None:
            other[:, -2:] = other[:, [-1, -2]]
        pair = np.stack([rarer, other], axis=1)
        return np.where(is_baseline[:, None, None], pair, pair[:, ::-1])

    def _summarise(self, draws: np.ndarray) -> np.ndarray:
        centre = draws if self.return_draws else draws.mean(axis=-1, keepdims=True)
        if self.ends is None:
            return centre
        return np.concatenate([centre, sorted_quantiles(np.sort(draws), self.ends)], axis=-1)
