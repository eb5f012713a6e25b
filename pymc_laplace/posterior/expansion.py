"""Average effects of two classes over many rows, by a second-order expansion in the draws.

Where a row's score is nearly certain, its probability is a quadratic in the coefficients to well
within the posterior's spread. The rows then sum to one gradient and one Hessian, and each draw
costs nothing more. The few other rows are scored under every draw.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pymc_laplace.data.blocks import map_blocks, row_blocks
from pymc_laplace.data.encoding import Encoding
from pymc_laplace.data.table import Table
from pymc_laplace.models.blueprint import Blueprint
from pymc_laplace.models.curves import Curve
from pymc_laplace.models.design import encode_numbers
from pymc_laplace.models.scores import BATCH_SIZE, Scores
from pymc_laplace.posterior.changes import Change
from pymc_laplace.posterior.narrow import ScoreMoments

# The third-order term is about this squared, over 6, of the first-order one. On the logit scale.
_NARROW = 0.2
_BLOCK = 2**13


class _TooWideError(Exception):
    """Too many rows' scores are uncertain for the expansion to save time."""


def expanded_effects(
    blueprint: Blueprint,
    scores: Scores,
    table: Table,
    shares: np.ndarray,
    changes: list[Change],
    max_rows: int,
) -> np.ndarray | None:
    """Return the effects as (change, outcome, sample), or None if the expansion does not apply."""
    encoding, link = blueprint.encoding, blueprint.link
    if len(blueprint.classes) > 2 or link.is_generative or hasattr(table.X, "tocsr"):
        return None
    if (moments := ScoreMoments.of(scores, link, len(table))) is None:
        return None
    effects = np.zeros((len(changes), scores.constant.size))
    for rows in row_blocks(len(table), BATCH_SIZE // max(len(encoding.names), 16)):
        batch = table.take(rows)
        offset = encode_numbers(batch).get("offset", np.zeros(len(batch)))
        sums = _Sums(moments, link.curve, offset, max_rows * len(batch) / len(table))
        try:
            effects += list(_effects(sums, encoding, batch, shares[rows], changes))
        except _TooWideError:
            return None
    return np.stack([-effects, effects], axis=1)


def _effects(
    sums: "_Sums", encoding: Encoding, table: Table, shares: np.ndarray, changes: list[Change]
) -> Iterator[np.ndarray]:
    X = encoding.encode(table.X) if encoding.is_additive else None
    density = None
    levels: dict[tuple, np.ndarray] = {}
    for change in changes:
        if X is None or (change.ends is None and change.column not in encoding.features):
            before, after, size = change.encode(table.X, encoding)
            yield sums.total([before, after], [-1, 1], shares / size)
        elif change.ends is None:
            density = sums.total([X], [1], shares, order=1) if density is None else density
            yield density * sums.moments.scores.slopes[encoding.features.index(change.column)]
        else:
            # One row shows which features a column sets, and to what.
            first = table.take(slice(1)).X
            ends = [matrix[0] for matrix in change.encode(first, encoding)[:2]]
            own = encoding.features_of(change.column)
            for end, row in zip(change.ends, ends, strict=True):
                if (change.column, end) not in levels:
                    levels[change.column, end] = sums.total([X], [1], shares, fixed=(own, row[own]))
            yield levels[change.column, change.ends[1]] - levels[change.column, change.ends[0]]


@dataclass(frozen=True)
class _Sums:
    """Sums a derivative of the curve over rows, under every draw."""

    moments: ScoreMoments
    curve: Curve
    offset: np.ndarray
    most_wide: float

    def total(
        self,
        matrices: list,
        signs: list[int],
        weights: np.ndarray,
        order: int = 0,
        fixed: tuple[list[int], np.ndarray] | None = None,
    ) -> np.ndarray:
        """Return the signed sum for these versions of the rows, with any features fixed."""
        limit = _NARROW * self.curve.prior_scale / 2.5

        def versions(rows: slice | np.ndarray) -> Iterator[np.ndarray]:
            for matrix in matrices:
                block = np.array(matrix[rows], order="F")
                if fixed is not None:
                    block[:, fixed[0]] = fixed[1]
                yield block

        def expand(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            blocks = list(versions(rows))
            summaries = [self.moments.centre_and_sd(block) for block in blocks]
            # One choice for all the versions, so that their remainders cancel.
            is_wide = np.max([sd for _, sd in summaries], axis=0) > limit
            form = np.zeros((len(self.moments.mean) + 1,) * 2)
            for block, (centre, _), sign in zip(blocks, summaries, signs, strict=True):
                share = sign * weights[rows] * ~is_wide
                terms = self.curve.derivatives(centre + self.offset[rows])[order : order + 3]
                form += _quadratic_form(block, *(share * term for term in terms))
            return form, rows.start + np.flatnonzero(is_wide)

        forms, others = zip(
            *map_blocks(expand, row_blocks(len(weights), _BLOCK), True), strict=True
        )
        if len(wide := np.concatenate(others)) > self.most_wide:
            raise _TooWideError
        deviations = self.moments.deviations[:, 0]
        steps = np.vstack([np.ones(deviations.shape[1]), deviations])
        total = np.einsum("is,is->s", np.sum(forms, axis=0) @ steps, steps)
        for rows in (wide[block] for block in self.moments.scores.blocks(len(wide))):
            for block, sign in zip(versions(rows), signs, strict=True):
                scores = self.moments.scores(block)[:, 0] + self.offset[rows, None]
                total += sign * weights[rows] @ self.curve.derivatives(scores)[order]
        return total


def _quadratic_form(
    X: np.ndarray, value: np.ndarray, slope: np.ndarray, bend: np.ndarray
) -> np.ndarray:
    """Return Q for which the rows' sum is v'Qv, with v = (1, the draw less the posterior mean)."""
    form = np.zeros((X.shape[1] + 2,) * 2)
    form[0] = value.sum(), slope.sum(), *(slope @ X)
    form[1, 1:] = bend.sum() / 2, *(bend @ X)
    form[2:, 2:] = (X.T * bend) @ X / 2
    return form
