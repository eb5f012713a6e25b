"""Kernels for PyTensor's matrix ops, alone or inside a `Blockwise`.

Small matrices are handled by whole-batch arithmetic, and large ones by LAPACK, one at a time.
A matrix that cannot be factored gives NaN, and so a rejected point.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.decomposition.eigen import Eigvalsh
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det, SLogDet
from pytensor.tensor.math import Dot
from pytensor.tensor.signal.conv import Convolve1d
from scipy.linalg import lapack

from pymc_laplace.backend.gaussian import LowerInverse
from pymc_laplace.backend.slots import Kernel, Site, expanded

# Up to this order, substitution across the whole batch beats one LAPACK call per matrix.
_SMALL_ORDER = 12
# The cost of one multiply-add in a matrix product, and in a factorisation or a solve.
_PRODUCT, _FACTOR = 0.06, 0.15


def _stacked(function: Callable, site: Site, cubes: float, operands: int = 1) -> Kernel:
    """Make a kernel of a function that takes its batch axes first, as NumPy's do.

    It takes about `cubes` times the cube of the matrix's order in multiply-adds.
    """
    back, front = range(-site.batch_ndim, 0), range(site.batch_ndim)

    def apply(*arrays: np.ndarray) -> Any:
        result = function(*(np.moveaxis(a, back, front).astype(float, copy=False) for a in arrays))
        if isinstance(result, tuple):
            return [np.moveaxis(part, front, back) for part in result]
        return np.moveaxis(result, front, back)

    *stack, _, order = site.shapes[0]
    cost = math.prod(stack) * (100 + 5 * order**2 + _FACTOR * cubes * order**3)
    return Kernel(apply, operands, cost=cost, calls=15)


def _or_nan(function: Callable, a: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Apply a NumPy function whose result has the shape of its last argument."""
    try:
        return function(a, *others)
    except np.linalg.LinAlgError:
        stack = np.broadcast_shapes(*(x.shape[:-2] for x in (a, *others)))
        full = [expanded(x, stack + x.shape[-2:]) for x in (a, *others)]
        if not stack:
            return np.full(full[-1].shape, np.nan)
        return np.stack([_or_nan(function, *parts) for parts in zip(*full, strict=True)])


def _factor(a: np.ndarray, lower: bool) -> np.ndarray:
    if a.shape[-1] <= 2 * _SMALL_ORDER:
        return _or_nan(partial(np.linalg.cholesky, upper=not lower), a)
    result = np.array(a, order="C")
    for at in np.ndindex(a.shape[:-2]):
        # The transpose is in Fortran's order, so it is factored in place.
        if lapack.dpotrf(result[at].T, lower=not lower, overwrite_a=True)[1]:
            result[at] = np.nan
    return result


def _substitute(a: np.ndarray, b: np.ndarray, lower: bool, unit: bool = False) -> np.ndarray:
    """Solve triangular systems, with `b` a stack of matrices."""
    stack, order = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    if order <= _SMALL_ORDER:
        # With the stack's first axis, the batch, innermost in memory.
        x = np.moveaxis(np.empty(stack[1:] + b.shape[-2:] + stack[:1]), -1, 0)
        x[...] = b
        for i in range(order) if lower else reversed(range(order)):
            if not unit:
                x[..., i, :] /= a[..., i, i, None]
            rest = slice(i + 1, None) if lower else slice(i)
            x[..., rest, :] -= a[..., rest, i, None] * x[..., i, None, :]
        return x
    x = np.array(expanded(b, stack + b.shape[-2:]).swapaxes(-1, -2), order="C")
    for at in np.ndindex(a.shape[:-2]):
        # All right-hand sides that share a matrix are solved together.
        own = tuple(i if n > 1 else slice(None) for i, n in zip(at, a.shape, strict=False))
        matrix, flipped = (a[at].T, True) if a[at].flags.c_contiguous else (a[at], False)
        sides = x[own].reshape(-1, order).T
        solved, singular = lapack.dtrtrs(
            matrix, sides, lower != flipped, flipped, unit, overwrite_b=1
        )
        x[own] = np.nan if singular else solved.T.reshape(x[own].shape)
    return x.swapaxes(-1, -2)


def _solver(solve: Callable, op: Any, site: Site, cubes: float, sweeps: int) -> Kernel:
    def apply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return solve(a, b) if op.b_ndim == 2 else solve(a, b[..., None])[..., 0]

    order, sides = site.shapes[0][-1], math.prod(site.shapes[1])
    kernel = _stacked(apply, site, cubes, 2)
    small = order <= _SMALL_ORDER
    own = (kernel.cost or 0) * site.varies[0] + (0 if small else 5000 * site.varies[0])
    cost = own + sweeps * sides * (3 + order * (1 if small else _FACTOR / 2))
    return Kernel(kernel.function, 2, cost=cost, calls=20 + 6 * sweeps * order * small)


def _solve_triangular(op: Any, site: Site) -> Kernel:
    return _solver(partial(_substitute, lower=op.lower, unit=op.unit_diagonal), op, site, 0, 1)


def _solve_factored(factor: np.ndarray, b: np.ndarray, lower: bool) -> np.ndarray:
    factor = factor if lower else factor.swapaxes(-1, -2)
    return _substitute(factor.swapaxes(-1, -2), _substitute(factor, b, True), False)


def _solve(op: Any, site: Site) -> Kernel | None:
    if op.assume_a == "gen":
        return _solver(partial(_or_nan, np.linalg.solve), op, site, 1, 2)
    if op.assume_a == "pos":
        return _solver(
            lambda a, b: _solve_factored(_factor(a, op.lower), b, op.lower), op, site, 0.3, 2
        )
    if op.assume_a == "sym":
        return _solver(
            lambda a, b: _or_nan(np.linalg.solve, _mirrored(a, op.lower), b), op, site, 1, 2
        )
    return None


def _mirrored(a: np.ndarray, lower: bool) -> np.ndarray:
    return np.where(np.tri(a.shape[-1], dtype=bool) == lower, a, a.swapaxes(-1, -2))


def _eigen(op: Any, site: Site) -> Kernel | None:
    if len(site.shapes) > 1:
        return None

    def values(a: np.ndarray) -> np.ndarray:
        finite = np.isfinite(a).all(axis=(-1, -2))[..., None]
        found = np.linalg.eigvalsh(np.where(finite[..., None], a, 0), "L" if op.lower else "U")
        return np.where(finite, found, np.nan)

    return _stacked(values, site, 8)


def _dot(op: Any, site: Site) -> Kernel:
    (*left, rows, inner), (*right, _, columns) = site.shapes
    stack, ndim = np.broadcast_shapes(left, right), site.batch_ndim
    at, work = len(stack), math.prod(stack) * rows * inner * columns
    back, front = range(-ndim, 0), range(ndim)
    batch = "wxyz"[:ndim]
    subscripts = f"...ik{batch},...kj{batch}->...ij{batch}"

    def apply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if inner == 1:
            return a * b
        a_batch, b_batch = a.shape[at + 2 :], b.shape[at + 2 :]
        if math.prod(a_batch) == 1:  # one matrix for the whole batch makes a single product
            flat = a.reshape(a.shape[: at + 2]) @ b.reshape(*b.shape[: at + 1], -1)
            return flat.reshape(*stack, rows, columns, *b_batch)
        if math.prod(b_batch) == 1:
            flipped = b.reshape(b.shape[: at + 2]).swapaxes(-1, -2)[..., None, :, :]
            flat = flipped @ a.reshape(*a.shape[: at + 2], -1)
            return flat.reshape(*stack, rows, columns, *a_batch)
        if min(rows, columns) == 1 or rows * inner * columns <= 200:
            return np.einsum(subscripts, a, b)
        a, b = (np.moveaxis(x, back, front) for x in (a, b))
        a, b = (x if x.itemsize in x.strides[-2:] else np.ascontiguousarray(x) for x in (a, b))
        return np.moveaxis(a @ b, front, back)

    moved = sum(math.prod(s) for s, varies in zip(site.shapes, site.varies, strict=True) if varies)
    return Kernel(apply, 2, cost=_PRODUCT * work + moved + work / max(inner, 1), calls=4)


def _convolve(op: Any, site: Site) -> Kernel | None:
    modes: Any = [] if site.varies[2] else np.unique(site.constants[2])
    if len(modes) != 1:
        return None
    (*_, first), (*_, second) = site.shapes[:2]
    short, long = sorted((first, second))
    length = long + short - 1 if modes[0] else long - short + 1
    stack, axis = np.broadcast_shapes(*(s[:-1] for s in site.shapes)), len(site.shapes[0]) - 1

    def apply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        taps, signal = (np.moveaxis(x, axis, 0) for x in ((a, b) if first < second else (b, a)))
        shape = np.broadcast_shapes(
            taps.shape[1:], signal.shape[1:], stack + (1,) * site.batch_ndim
        )
        result = np.zeros((length, *shape), np.result_type(a, b))
        if modes[0]:
            for lag, tap in enumerate(taps):
                result[lag : lag + long] += tap * signal
        elif length < short:
            for i in range(length):
                result[i] = np.einsum("i...,i...->...", taps[::-1], signal[i : i + short])
        else:
            for lag, tap in enumerate(taps[::-1]):
                result += tap * signal[lag : lag + length]
        return np.moveaxis(result, 0, axis)

    cost = 2 * math.prod(stack) * short * min(length, long)
    return Kernel(apply, 2, cost=cost, calls=15 + 3 * min(short, length))


def _invert_factored(factor: np.ndarray) -> np.ndarray:
    result = np.array(factor, order="C")
    for at in np.ndindex(factor.shape[:-2]):
        if lapack.dpotri(result[at].T, overwrite_c=True)[1]:
            result[at] = np.nan
    return result


KERNELS: dict[type, Callable[[Any, Site], Kernel | None]] = {
    Cholesky: lambda op, site: _stacked(partial(_factor, lower=op.lower), site, 0.25),
    CholeskySolve: lambda op, site: _solver(
        partial(_solve_factored, lower=op.lower), op, site, 0, 2
    ),
    Convolve1d: _convolve,
    Det: lambda op, site: _stacked(np.linalg.det, site, 0.5),
    Dot: _dot,
    LowerInverse: lambda op, site: _stacked(_invert_factored, site, 0.5),
    Eigvalsh: _eigen,
    MatrixInverse: lambda op, site: _stacked(partial(_or_nan, np.linalg.inv), site, 2),
    SLogDet: lambda op, site: _stacked(np.linalg.slogdet, site, 0.5),
    Solve: _solve,
    SolveTriangular: _solve_triangular,
}
