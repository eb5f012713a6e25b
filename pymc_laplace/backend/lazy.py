"""A Dask array as a leaf of a PyTensor graph."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op


class LazyRows(Op):
    """Stands for a Dask array, chunked by rows, with known chunk sizes.

    `laplace_fit` sums over its partitions. Anything else that evaluates the graph loads it whole.
    """

    def __init__(self, array: Any) -> None:
        self.array = array

    def make_node(self) -> Apply:
        """Declare a tensor of the array's shape."""
        return Apply(self, [], [pt.tensor(dtype=self.array.dtype.name, shape=self.array.shape)])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        """Load the array."""
        outputs[0][0] = np.asarray(self.array)

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        """Keep rewrites from loading the array."""
        return False
