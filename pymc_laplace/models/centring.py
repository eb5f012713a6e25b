"""The map from `beta` to standardised coefficients, on which the default prior is N(0, I).

Standardising `year:treated` as a column of its own would give it the spread of the years' distance
from zero, and the prior would erase its coefficient. Here it is `(year - mean) (treated - mean)`,
which is a combination of the model's features wherever the lower-order terms are present. A
factor's levels have independent effects about their mean, so that none of them is special.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import sparse

from pymc_laplace.data.encoding import Encoding
from pymc_laplace.data.moments import Moments
from pymc_laplace.data.terms import Part
from pymc_laplace.models.monomials import Atom, Basis, Block, Monomial, Weights, find_blocks

# Half the distance between an indicator's two values.
_INDICATOR_SPREAD = 0.5


@dataclass(frozen=True)
class Whitening:
    """The matrix diag(diagonal) + left @ right, which is never formed if it is wide."""

    diagonal: np.ndarray
    left: np.ndarray
    right: np.ndarray

    @classmethod
    def of_matrix(cls, matrix: np.ndarray) -> "Whitening":
        """Split a matrix that has no zero on its diagonal."""
        rest = matrix - np.diag(matrix.diagonal())
        rows = rest.any(axis=1)
        return cls(matrix.diagonal().copy(), np.eye(len(matrix))[:, rows], rest[rows])

    @property
    def log_det(self) -> float:
        """The log of the size of the determinant."""
        return np.log(np.abs(self.diagonal)).sum() + np.linalg.slogdet(self._capacitance())[1]

    def inverse(self) -> "Whitening":
        """Invert by the Woodbury identity."""
        left = np.linalg.solve(self._capacitance().T, self.left.T / self.diagonal).T
        return Whitening(1 / self.diagonal, -left, self.right / self.diagonal)

    def scaled(self, factor: float) -> "Whitening":
        """Multiply by a number."""
        return Whitening(self.diagonal * factor, self.left * factor, self.right)

    def with_unit_rows(self, rows: np.ndarray) -> "Whitening":
        """Leave the flagged coefficients as they are."""
        return Whitening(np.where(rows, 1, self.diagonal), self.left * ~rows[:, None], self.right)

    def split_first(self) -> tuple[np.ndarray, "Whitening"]:
        """Return the rest of the intercept's row, and the map of the other coefficients."""
        rest = Whitening(self.diagonal[1:], self.left[1:], self.right[:, 1:])
        used = rest.left.any(axis=0)
        return self.left[0] @ rest.right, Whitening(
            rest.diagonal, rest.left[:, used], rest.right[used]
        )

    def _capacitance(self) -> np.ndarray:
        return np.eye(len(self.right)) + (self.right / self.diagonal) @ self.left


def whiten(encoding: Encoding, moments: Moments, intercept: bool, by_level: bool) -> Whitening:
    """Return the standardising map, with the intercept first if there is one.

    With `by_level`, a factor's coefficients are standardised together; otherwise each by itself.
    """
    moments = moments.select(np.arange(len(encoding.features)))
    mean, spread, anchor = moments.mean, moments.spread, moments.ones
    variance = moments.squares / moments.weight
    if intercept:
        mean, spread, variance = (
            np.append(a, b) for a, b in [(1, mean), (1, spread), (0, variance)]
        )
        anchor = np.append(True, anchor)
    anchor = anchor & (np.cumsum(anchor) == 1)
    about_zero = np.hypot(spread, mean)
    # The data say nothing of a constant column's units; take it for an indicator.
    spread = np.where(anchor, 1, np.where(spread > 0, spread, _INDICATOR_SPREAD))
    # With no constant, a column's origin is part of the model.
    about_zero = np.where(about_zero > 0, about_zero, spread)
    blocks = find_blocks(encoding, anchor, int(intercept))
    is_simple = all(len(m) < 2 for block in blocks for m in block.monomials) and not any(
        part.contrasts is not None for block in blocks for part in block.parts
    )
    if not blocks or (anchor.any() and is_simple):
        return _centre_each(blocks * by_level, anchor, mean, spread if anchor.any() else about_zero)
    columns = _Columns(Basis(blocks), mean, variance, spread, about_zero)
    return _centre_products(blocks, columns, by_level)


def _centre_each(
    blocks: list[Block], anchor: np.ndarray, mean: np.ndarray, spread: np.ndarray
) -> Whitening:
    diagonal, left, right = spread.copy(), [anchor * 1.0], [np.where(anchor, 0, mean)]
    for block in blocks:
        if (count := len(block.positions)) > 1 and block.parts[0].is_contrast:
            # `_level_root` of dummies, without its square matrix.
            members = np.isin(np.arange(len(mean)), block.positions) * 1.0
            diagonal[block.positions] = size = np.sqrt(2) * _INDICATOR_SPREAD
            left.append(-members * size * (1 - (count + 1) ** -0.5) / count)
            right.append(members)
    return Whitening(diagonal, np.array(left).T, np.array(right))


@dataclass(frozen=True)
class _Columns:
    """The features, as products and in numbers."""

    basis: Basis
    mean: np.ndarray
    variance: np.ndarray
    spread: np.ndarray
    about_zero: np.ndarray

    def summarise(self, numbers: Monomial) -> tuple[float, float] | None:
        """Return the mean and spread of a product of numeric columns, if the features show them."""
        if (found := self.basis.express(numbers)) is None:
            return None
        parts = list(found)
        if len(parts) == 1:
            return self.mean[parts[0]], self.spread[parts[0]]
        # A column that is there only level by level, as in `group / x`.
        total = self.mean[parts].sum()
        squares = np.sum(self.variance[parts] + self.mean[parts] ** 2)
        varies = squares > total**2 * (1 + 1e-14)
        return total, np.sqrt(squares - total**2) if varies else _INDICATOR_SPREAD

    def level_centre(self, atom: Atom, part: Part) -> float:
        """Return a contrast's mean over the rows or, failing that, over the levels."""
        if not part.is_contrast:
            return 0.0
        if (found := self.basis.express((atom,))) is not None:
            return self.average(found)
        return 1 / part.size if part.contrasts is None else part.contrasts[:, atom.index].mean()

    def average(self, weights: Weights) -> float:
        """Return the mean of a combination of features."""
        return sum(weight * self.mean[position] for position, weight in weights.items())

    def centre(self, block: Block) -> tuple[list[Weights], list[float], bool]:
        """Return what centring adds to each feature, its spread, and if levels are yet to scale."""
        parts = {part.expression.text: part for part in block.parts if part.levels is not None}
        numbers = [tuple(atom for atom in m if atom.kind == "number") for m in block.monomials]
        levels = [
            {a: self.level_centre(a, parts[a.factor]) for a in m if a.kind != "number"}
            for m in block.monomials
        ]
        summaries = {atom: self.summarise((atom,)) for atoms in numbers for atom in atoms}
        known = {atom: found for atom, found in summaries.items() if found is not None}
        if len(known) == len(summaries):
            means = {atom: mean for atom, (mean, _) in known.items()}
            lower = self.basis.lower_terms(block.monomials, [c | means for c in levels])
            if lower is not None:
                return lower, [np.prod([known[a][1] for a in atoms]) for atoms in numbers], True

        # Without its lower-order terms, a product's origin is part of the model.
        constant = self.basis.express(())
        lower = self.basis.lower_terms(block.monomials, levels)
        pooled = [found for atoms in numbers if (found := self.summarise(atoms))]
        has_contrast = any(part.is_contrast for part in block.parts)
        if by_level := has_contrast and lower is not None and len(pooled) == len(numbers):
            spreads = [sd if constant else np.hypot(mean, sd) for mean, sd in pooled]
        else:
            lower = [{} for _ in numbers]
            spreads = list((self.spread if constant else self.about_zero)[block.positions])
        assert lower is not None
        for position, weights in zip(block.positions, lower, strict=True):
            mean = self.mean[position] + self.average(weights)
            for part, weight in (constant or {}).items():
                weights[part] = weights.get(part, 0) - mean * weight
        return lower, spreads, by_level


def _centre_products(blocks: list[Block], columns: _Columns, by_level: bool) -> Whitening:
    size = len(columns.mean)
    lower, scale = sparse.lil_array((size, size)), np.zeros((size, size))
    for block in blocks:
        added, spreads, has_levels = columns.centre(block)
        for position, weights in zip(block.positions, added, strict=True):
            for other, weight in weights.items():
                lower[other, position] += weight
        roots = [_level_root(part, by_level) for part in block.parts if has_levels]
        root = reduce(np.kron, roots[::-1]) if roots else np.eye(len(spreads))
        scale[np.ix_(block.positions, block.positions)] = root * spreads
    # Features depend only on lower-order ones, so the series for the inverse ends.
    forward, power, step = np.eye(size), -lower.toarray(), -lower.tocsr()
    for _ in range(size):
        if not power.any():
            break
        forward, power = forward + power, step @ power
    return Whitening.of_matrix(sparse.csr_array(scale) @ forward)


def _level_root(part: Part, by_level: bool) -> np.ndarray:
    """Return the root of the precision of contrasts between levels that are independent.

    Any difference between two levels has the prior of an indicator's coefficient.
    """
    if not part.is_contrast:
        return np.eye(part.width)
    if not by_level:
        return _INDICATOR_SPREAD * np.eye(part.width)
    coding = part.contrasts
    if coding is None:
        coding = np.delete(np.eye(part.size), part.reference or 0, axis=1)
    centred = coding - coding.mean(axis=0)
    return _INDICATOR_SPREAD * np.linalg.cholesky(2 * centred.T @ centred).T
