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
    """Return the transform that PyMC gives a random variable unless it is told otherwise."""
    return _default_transform(getattr(rv.owner.op, "core_op", rv.owner.op), rv)


def own_log_density(rv: Any, value: Any) -> Any:
    """Return the log density that a variable's distribution defines, with no rewriting.

    Unlike `pm.logp`, this raises NotImplementedError instead of deriving one from the graph.
    """
    return _logprob(rv.owner.op, (value,), *rv.owner.inputs)
