"""Weighted products of designs: the blocks of A'WA."""

from typing import Any

import numpy as np
from scipy import sparse

# From this many weightings of one design, multiplying its columns once is the quicker way.
_MANY_WEIGHTINGS = 12
# Rows whose columns' products stay in cache.
_PRODUCT_ELEMENTS = 60_000
# A sparse product this full is added up faster, and in less memory, as a dense one.
_DENSE_SHARE = 0.25


def grams(left: Any, weights: np.ndarray, right: Any) -> Any:
    """Return left' diag(w) right for each row w of `weights`. None is a column of ones."""
    if left is None:
        return (weights.sum(axis=1, keepdims=True) if right is None else weights @ right)[:, None]
    if right is None or (sparse.issparse(right) and not sparse.issparse(left)):
        return [block.T for block in grams(right, weights, left)]
    if sparse.issparse(left):
        return [_sparse_gram(left, w, right) for w in weights]
    if left is right and len(weights) >= _MANY_WEIGHTINGS:
        return _by_column_products(left, weights)
    return [_dense_gram(left, w, right) for w in weights]


def _sparse_gram(left: Any, weights: np.ndarray, right: Any) -> Any:
    data = left.data * np.repeat(weights, np.diff(left.indptr))
    gram = sparse.csc_array((data, left.indices, left.indptr), left.shape[::-1]) @ right
    is_full = sparse.issparse(gram) and gram.nnz > _DENSE_SHARE * np.prod(gram.shape)
    return gram.toarray() if is_full else gram


def _dense_gram(left: np.ndarray, weights: np.ndarray, right: np.ndarray) -> np.ndarray:
    if left is right and (weights.min() >= 0 or weights.max() <= 0):
        # A matrix times its own transpose takes half the arithmetic.
        scaled = left * np.sqrt(np.abs(weights))[:, None]
        return np.sign(weights.sum()) * (scaled.T @ scaled)
    return (left * weights[:, None]).T @ right


def _by_column_products(design: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Multiply each column by those up to halfway round from it, which covers every pair."""
    rows, size = design.shape
    bands = np.zeros((size // 2 + 1, size, len(weights)))
    step = max(256, _PRODUCT_ELEMENTS // size)
    for start in range(0, rows, step):
        block, own = design[start : start + step].T, weights[:, start : start + step].T
        twice = np.empty((size + len(bands), block.shape[1]))
        twice[:size], twice[size:] = block, block[: len(bands)]
        for offset, band in enumerate(bands):
            band += (twice[:size] * twice[offset : offset + size]) @ own
    result = np.empty((size, size, len(weights)))
    first = np.arange(size)
    second = (first + np.arange(len(bands))[:, None]) % size
    result[first, second] = result[second, first] = bands
    return np.moveaxis(result, -1, 0)
