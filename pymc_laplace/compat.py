"""The names in PyMC and PyTensor that are private, or that move between their versions.

tests/test_compat.py checks what is assumed of each.
"""

import sys
from typing import Any

import pytensor
from pytensor.tensor.subtensor import unflatten_index_variables

__all__ = ["IfElse", "unflatten_index_variables"]

IfElse: Any = sys.modules[pytensor.ifelse.__module__].IfElse
