"""The names in PyMC and PyTensor that are private, or that move between their versions.

tests/test_compat.py checks what is assumed of each.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any

import pytensor
from pymc.distributions.distribution import _support_point
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.subtensor import unflatten_index_variables

__all__ = ["IfElse", "unflatten_index_variables"]

IfElse: Any = sys.modules[pytensor.ifelse.__module__].IfElse
# Decorators that define a distribution, given the class of its op.
register_log_density = _logprob.register
register_support_point = _support_point.register
register_default_transform = _default_transform.register
# PyTensor's flags belong to the process, so two threads must not change and restore them at once.
_FLAGS = RLock()


@contextmanager
def building_graphs() -> Iterator[None]:
    """Keep PyTensor from calling a C++ compiler, and from storing a traceback in each variable."""
    with _FLAGS, pytensor.config.change_flags(cxx="", traceback__limit=0):
        yield


def default_transform(rv: Any) -> Any:
    """Return the transform that PyMC gives a random variable unless it is told otherwise.

    For a `pymc.dims` variable it is that of the plain one, which has the same name.
    """
    if hasattr(rv.type, "dims"):
        rv = rewrite_graph(rv.values, include=("lower_xtensor",), clone=True)
        while not isinstance(rv.owner.op, RNGConsumerOp):
            rv = rv.owner.inputs[0]
    return _default_transform(rv.owner.op, rv)


def has_own_transform(model: Any, rv: Any) -> bool:
    """Tell whether the user gave a variable a transform, such as `ordered`."""
    transform = model.rvs_to_transforms[rv]
    if transform is None:
        return False
    default = default_transform(rv)
    return default is None or getattr(transform, "name", None) != getattr(default, "name", None)


def own_log_density(rv: Any, value: Any) -> Any:
    """Return the log density that a variable's distribution defines, with no rewriting.

    Unlike `pm.logp`, this raises NotImplementedError instead of deriving one from the graph.
    """
    return _logprob(rv.owner.op, (value,), *rv.owner.inputs)


def numba_function(inputs: list[Any], outputs: list[Any]) -> Any:
    """Compile a graph with no shared variables, and return it without PyTensor's slow wrapper."""
    return pytensor.function(inputs, outputs, mode="NUMBA").vm.jit_fn
