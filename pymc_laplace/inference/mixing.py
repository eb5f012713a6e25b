"""The triangular factor of an inner precision, as a smooth function of the hyperparameters."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymc_laplace.inference.precision import Precision

# A pattern of change is kept if it moves the whitened draws by this much, in all.
_NOTICEABLE = 0.25
# Each pattern costs one more product per draw.
_MOST_PATTERNS, _MOST_ENTRIES = 6, 200_000


class _Stage(NamedTuple):
    rows: slice
    columns: slice
    #: The matrix at the mode, on top of the patterns in which it changes.
    stack: Any
    transposed: Any
    #: From features to each pattern's multiple.
    multiples: np.ndarray


def _stage(index: int, factors: Sequence[Precision], fit: np.ndarray, say: np.ndarray) -> _Stage:
    """Find the few patterns that account for one stage's change between the factors."""
    rows, columns, base = factors[0].stages[index]
    matrices, multiples = [base], np.empty((0, fit.shape[1]))
    if len(factors) > 1 and base.size < _MOST_ENTRIES:
        changes = [factor.stages[index][2] - base for factor in factors]
        spread = factors[0].spread[factors[0].order]
        whitened = (change * spread[columns] / spread[rows, None] for change in changes)
        if sparse.issparse(base):
            flat = sparse.vstack([change.reshape(1, -1) for change in whitened], format="csr")
            flat = flat[:, np.unique(flat.indices)].toarray()
        else:
            flat = np.stack([change.ravel() for change in whitened])
        squares, vectors = np.linalg.eigh(flat @ flat.T * say * say[:, None])
        vectors = vectors[:, squares > _NOTICEABLE**2 * (say @ say)][:, -_MOST_PATTERNS:]
        for recipe in vectors.T * say:
            matrices.append(sum(w * change for w, change in zip(recipe, changes, strict=True)))
        patterns = (vectors.T * say) @ flat
        multiples = (patterns @ flat.T / (patterns**2).sum(axis=1, keepdims=True)) @ fit
    stack: Any = sparse.vstack(matrices, "csr") if sparse.issparse(base) else np.vstack(matrices)
    if sparse.issparse(stack) and stack.nnz > 0.1 * np.prod(stack.shape):
        stack = stack.toarray()
    return _Stage(rows, columns, stack, stack.T, multiples)


class Mixing:
    """Multiplies by R, in the notation of `Precision`, at each point's own hyperparameters.

    R keeps a unit diagonal, so however roughly it is interpolated, it preserves volume.

    Parameters
    ----------
    factors
        The precision at the mode, then at other hyperparameters.
    fit
        Maps values at the factors to the coefficients of the features that interpolate them.
    say
        How much each factor counts in the choice of patterns.
    """

    def __init__(self, factors: Sequence[Precision], fit: np.ndarray, say: np.ndarray) -> None:
        self._order = np.arange(len(factors[0].scale))[factors[0].order]
        self._restore = factors[0].restore
        self._stages = [_stage(i, factors, fit, say) for i in range(len(factors[0].stages))]

    def __call__(self, z: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, Callable]:
        """Return R z, and a function from its gradient to those of z and the features."""
        x, tape = z[self._order], []
        for stage in self._stages:
            multiples = stage.multiples @ features
            products = (stage.stack @ x[stage.columns]).reshape(len(multiples) + 1, -1, z.shape[1])
            x[stage.rows] += products[0]
            if len(multiples):
                x[stage.rows] += np.einsum("pib,pb->ib", products[1:], multiples)
            tape.append((stage, multiples, products[1:]))

        def pull(gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            slope, by_feature = gradient[self._order], np.zeros_like(features)
            for stage, multiples, products in reversed(tape):
                own = slope[stage.rows]
                if len(multiples):
                    by_feature += stage.multiples.T @ np.einsum("pib,ib->pb", products, own)
                    own = own * np.vstack([np.ones(z.shape[1]), multiples])[:, None]
                slope[stage.columns] += stage.transposed @ own.reshape(-1, z.shape[1])
            return self._restore(slope), by_feature

        return self._restore(x), pull
