"""What an earlier fit knows of each level's effects, given the other parameters.

In standard units u, with effects Lu, a level's rows act as a normal likelihood of precision P and
shift h on the effects. Given the rest, u is then normal with precision A = I + L'PL and mean
A⁻¹L'h. Unlike a regression on the rest, this keeps how effects shrink when their sd does. P, and h
as a linear function of the other parameters, are estimated from the draws.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_laplace.data.blocks import row_blocks
from pymc_laplace.models.effects import Entries

# Each round of the estimate about halves its distance from the fixed point.
_ROUNDS = 6
_BLOCK_SIZE = 2**20


def add_levels(
    name: str, effects: np.ndarray, roots: np.ndarray, white: np.ndarray, root: Entries, z: Any
) -> TensorVariable:
    """Return the effects in the model in context.

    `effects` (level[, outcome], term, sample), `roots` (sample, term, term) and the other
    parameters' `white` (sample, parameter) are draws. `root` and `z` stand for the last two.
    """
    levels, *_, own, count = effects.shape
    flat, design = effects.reshape(levels, -1, count).mT, np.column_stack([np.ones(count), white])
    # In softmax, rows tie a level's classes together, so these count as more terms.
    terms = flat.shape[-1]
    roots = np.kron(np.eye(terms // own), roots)
    root = {(i + at, k + at): x for at in range(0, terms, own) for (i, k), x in root.items()}
    blocks = row_blocks(len(flat), _BLOCK_SIZE // (count * terms**2))
    estimates = [_estimate(flat[rows], roots, design) for rows in blocks]
    precision, shift = (np.concatenate(parts) for parts in zip(*estimates, strict=True))

    # Entry by entry, on vectors over the levels, which keeps them visibly independent.
    indices = range(terms)
    h = [shift[:, i, 0] + pt.dot(shift[:, i, 1:], z) for i in indices]
    column = [[(i, entry) for (i, k), entry in root.items() if k == j] for j in indices]
    lower: Entries = {}
    for i in indices:
        for j in range(i + 1):
            entry = sum(precision[:, a, b] * (x * y) for a, x in column[i] for b, y in column[j])
            entry = entry + float(i == j) - sum(lower[i, k] * lower[j, k] for k in range(j))
            lower[i, j] = pt.sqrt(entry) if i == j else entry / lower[j, j]
    noise = pm.Normal(f"earlier_{name}_standard", shape=(len(flat), terms))
    solved: list[Any] = []
    for i in indices:
        known = sum(lower[i, k] * solved[k] for k in range(i))
        solved.append((sum(x * h[a] for a, x in column[i]) - known) / lower[i, i])
    u: dict[int, Any] = {}
    for i in reversed(indices):
        u[i] = (solved[i] + noise[:, i] - sum(lower[k, i] * u[k] for k in u)) / lower[i, i]
    rows = [sum(entry * u[k] for (i, k), entry in root.items() if i == row) for row in indices]
    return pt.stack(rows, axis=-1).reshape(effects.shape[:-1])


def _estimate(
    effects: np.ndarray, roots: np.ndarray, design: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return P (level, term, term) and h's coefficients, by maximum likelihood on the draws."""
    levels, count, terms = effects.shape
    outer = (design[:, :, None] * design[:, None]).reshape(count, -1)
    size, identity = design.shape[1], np.eye(terms)
    typical = np.linalg.cholesky((roots @ roots.mT).mean(axis=0))
    unit = np.linalg.inv(typical)
    precision = np.zeros((levels, terms, terms))
    for remaining in reversed(range(_ROUNDS + 1)):
        inner = identity + roots.mT @ precision[:, None] @ roots
        variance = roots @ (1 / inner if terms == 1 else np.linalg.inv(inner)) @ roots.mT
        gram = (variance.reshape(levels, count, -1).mT @ outer).reshape(
            -1, terms, terms, size, size
        )
        gram = gram.swapaxes(2, 3).reshape(levels, terms * size, -1)
        shift = np.linalg.solve(gram, (effects.mT @ design).reshape(levels, -1, 1))
        shift = shift.reshape(levels, terms, size)
        if not remaining:
            break
        residuals = effects - (variance @ (design @ shift.mT)[..., None])[..., 0]
        # Move P until the variance that it implies is that of the residuals; it cannot be negative.
        precision += np.linalg.inv(residuals.mT @ residuals / count)
        precision -= np.linalg.inv(variance.mean(axis=1))
        values, vectors = np.linalg.eigh(typical.T @ precision @ typical)
        precision = unit.T @ (vectors * np.maximum(values, 0)[:, None]) @ vectors.mT @ unit
    return precision, shift
