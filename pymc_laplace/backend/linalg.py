"""NumPy versions of PyTensor's matrix ops, over any leading batch axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from scipy.linalg import lapack

# Up to this order, substitution across the whole batch beats one LAPACK call per matrix.
_SMALL_ORDER = 12


def _cholesky(op: Any, matrices: np.ndarray) -> np.ndarray:
    """Factor each matrix; one that is not positive definite gives NaN, and so a rejected point."""
    try:
        return np.linalg.cholesky(matrices, upper=not op.lower)
    except np.linalg.LinAlgError:
        if matrices.ndim == 2:
            return np.full_like(matrices, np.nan)
        return np.stack([_cholesky(op, matrix) for matrix in matrices])


def _solve_triangular(op: Any, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    b = b[..., None] if op.b_ndim == 1 else b
    batch, order = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    x = np.broadcast_to(b, batch + b.shape[-2:]).astype(float)
    if order <= _SMALL_ORDER:
        for i in range(order) if op.lower else reversed(range(order)):
            if not op.unit_diagonal:
                x[..., i, :] /= a[..., i, i, None]
            rest = slice(i + 1, None) if op.lower else slice(i)
            x[..., rest, :] -= a[..., rest, i, None] * x[..., i, None, :]
    else:
        a = np.broadcast_to(a, batch + a.shape[-2:])
        for at in np.ndindex(batch):
            solved, singular = lapack.dtrtrs(a[at], x[at], op.lower, unitdiag=op.unit_diagonal)
            x[at] = np.nan if singular else solved
    return x[..., 0] if op.b_ndim == 1 else x


def _matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.size == a.shape[-2] * a.shape[-1] and b.shape[-1] == 1:
        # One matrix and many vectors make a single matrix product.
        return (b[..., 0] @ a.reshape(a.shape[-2:]).T)[..., None]
    return a @ b


def matrix_function(core_op: Any) -> Callable | None:
    """Return a function that applies the op to stacks of matrices, if there is one."""
    if isinstance(core_op, Dot):
        return _matmul
    if isinstance(core_op, Cholesky):
        return partial(_cholesky, core_op)
    if isinstance(core_op, SolveTriangular):
        return partial(_solve_triangular, core_op)
    return None
