"""Differentiate a graph, for `Program` to evaluate."""

from collections.abc import Sequence
from typing import Any

import pytensor
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan


class NoDerivativeError(Exception):
    """A derivative does not exist, or would take longer to build than differences take to run."""


def gradients(cost: Any, wrt: Sequence[Any]) -> list[Any]:
    """Differentiate, with zeros for whatever the cost does not depend on."""
    if any(isinstance(node.op, Scan) and node.op.info.n_mit_mot for node in toposort([cost])):
        raise NoDerivativeError("the gradient of a loop is not differentiated again")
    try:
        return pytensor.grad(cost, list(wrt), disconnected_inputs="ignore")
    except Exception as error:  # ops signal a missing derivative with many types
        raise NoDerivativeError(str(error)) from error
