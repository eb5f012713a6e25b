"""The data that a result keeps in its `constant_data` group."""

from typing import Any

import numpy as np
from pytensor.graph.traversal import ancestors
from scipy import sparse


def stored_constants(model: Any) -> dict[str, np.ndarray]:
    """Return the dense `pm.Data` that `pm.sample` stores. PyMC's own function copies it."""
    read = set(ancestors(model.basic_RVs + model.deterministics + model.potentials))
    only_observed = {model.rvs_to_values[rv] for rv in model.observed_RVs} - read
    values = {
        data.name: data.get_value(borrow=True) if hasattr(data, "get_value") else data.data
        for data in model.data_vars
        if data not in only_observed
    }
    return {name: value for name, value in values.items() if not sparse.issparse(value)}
