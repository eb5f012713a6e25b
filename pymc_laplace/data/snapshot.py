"""A model's training rows, safe from what the caller later does to its own data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_laplace.data.containers import Matrix
from pymc_laplace.data.encoding import Encoding
from pymc_laplace.data.moments import Moments
from pymc_laplace.data.table import Request, Table, is_reference

# Larger predictors are used in place, and sealed.
_BORROW_FROM_BYTES = 2**25


@dataclass(frozen=True)
class Seal:
    """A random projection of each row, which all but any change to a matrix alters."""

    direction: np.ndarray
    projection: np.ndarray
    tolerance: float

    @classmethod
    def of(cls, matrix: Matrix, moments: Moments) -> "Seal":
        """Seal a matrix whose columns have these moments."""
        spread = np.where(moments.spread > 0, moments.spread, 1)
        direction = np.random.default_rng(0).uniform(1, 2, matrix.shape[1]) / spread
        # Sums are rounded differently by different numbers of threads.
        tolerance = 1e-12 * direction @ (np.abs(moments.mean) + spread)
        return cls(direction, matrix @ direction, tolerance)

    def verify(self, matrix: Matrix) -> None:
        """Refuse a matrix that is not the sealed one."""
        is_same = matrix.shape == (len(self.projection), len(self.direction))
        with np.errstate(all="ignore"):
            if is_same and np.allclose(
                matrix @ self.direction, self.projection, 1e-11, self.tolerance
            ):
                return
        raise ValueError(
            "X has been changed since the model was built. Predictors of 32 MB or more are used "
            "in place, so build the model again, or give it X.copy()."
        )


@dataclass(frozen=True)
class Snapshot:
    """The training data: as they were given, and as the model's arrays."""

    request: Request
    arrays: dict[str, Any]  # by their names in the model, but "y" for "y_data"
    fingerprint: dict[str, Any]
    seal: Seal | None = None

    def rows(self, encoding: Encoding) -> Request:
        """Return the data as they were given."""
        if self.seal is not None:
            matrix = encoding.encode(self.request.X)
            self.seal.verify(matrix[:, : len(self.seal.direction)] if encoding.extras else matrix)
        return self.request


def is_borrowed(X: Any) -> bool:
    """Tell whether predictors are too large to copy."""
    return (X.nnz if sparse.issparse(X) else X.size) * 8 >= _BORROW_FROM_BYTES


def own_copy(request: Request) -> Request:
    """Return the request with predictors of its own, unless they are large."""
    X = request.X
    if isinstance(X, pd.DataFrame):
        X = X.copy(deep=not is_borrowed(X))
    elif not is_borrowed(X):
        X = X.copy()
    return Request(X, request.arguments, request.groups)


def with_own_rows(request: Request, table: Table) -> Request:
    """Return the request with copies of the row arguments that were given as values."""
    arguments, groups = (
        {name: s if is_reference(s) else found[name].copy() for name, s in sources.items()}
        for sources, found in ((request.arguments, table.arguments), (request.groups, table.groups))
    )
    return Request(request.X, arguments, groups)
