"""Put a design's arrays into the model in context."""

from typing import Any

import pymc as pm
import pytensor
from pytensor.graph import Variable
from scipy import sparse

from pymc_laplace.backend.lazy import LazyRows
from pymc_laplace.data.containers import library


def add_data(name: str, values: Any, dims: tuple[str, ...]) -> Variable:
    """Add an array as `pm.Data` does, but without its copy and its search for NaN.

    Sparse and Dask arrays are only leaves of the graph, since a result cannot hold them.
    """
    if library(values) == "dask":
        return LazyRows(values)()
    if sparse.issparse(values):
        from pytensor.sparse import as_sparse_variable

        # A constant, because nutpie cannot pass a shared sparse matrix.
        return as_sparse_variable(values, name=name)
    model = pm.modelcontext(None)
    variable = pytensor.shared(values, name, borrow=True)
    if dims[0] not in model.dim_lengths:
        model.add_coord(dims[0], length=variable.shape[0])
    model.register_data_var(variable, dims=dims)
    return variable
