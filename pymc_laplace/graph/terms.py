"""Ask each distribution for its log density, where PyMC's slow derivation would do no more."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Add
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

from pymc_laplace.backend.gaussian import GaussianDensity
from pymc_laplace.compat import own_log_density
from pymc_laplace.graph.patterns import op_of

# The densities defined in these modules are formulas. Those of time series and of users' own
# distributions may be derived from a graph, which goes wrong while their parameters are random.
_FORMULAS = (
    "pytensor.tensor.random.basic",
    "pymc_laplace.",
    *(f"pymc.distributions.{name}" for name in ("continuous", "discrete", "multivariate")),
    *(f"pymc.distributions.{name}" for name in ("mixture", "censored")),
)
# From this size the gradient of a normal's density is worth its own formula.
_LARGE_NORMAL = 25


def direct_terms(
    model: pm.Model, rvs: Sequence[Any], values: Mapping[Any, Any], transforms: Mapping[Any, Any]
) -> list[Any] | None:
    """Return each variable's log density, Jacobian included, or None if PyMC must derive them.

    The terms are graphs of the model's variables and of the transformed `values`.
    """
    named = set(model.basic_RVs)
    inputs = ancestors([v for rv in rvs for v in rv.owner.inputs], blockers=named)
    parts = [v for v in inputs if v not in named and isinstance(op_of(v), RNGConsumerOp)]
    if not all(map(_has_formula, [*rvs, *parts])):
        return None
    terms = []
    for rv in rvs:
        try:
            term = _log_density(rv)
        except NotImplementedError:
            return None
        if transform := transforms.get(rv):
            jacobian = transform.log_jac_det(values[rv], *rv.owner.inputs)
            if jacobian.ndim > term.ndim:
                return None
            extra = tuple(range(jacobian.ndim, term.ndim))
            term = (term.sum(extra) if extra else term) + jacobian
        terms.append(term)
    return terms


def is_random(term: Any) -> bool:
    """Tell whether a graph's value depends on a random generator."""
    shapes = [v for v in ancestors([term]) if isinstance(op_of(v), Shape | Shape_i)]
    return any(isinstance(v.type, RandomType) for v in ancestors([term], blockers=shapes))


def _has_formula(rv: Any) -> bool:
    op = rv.owner.op
    if isinstance(op, MvNormalRV):  # PyMC's derivation spots one that is given by its precision
        return _is_process(rv)
    return type(op).__module__.startswith(_FORMULAS) and not getattr(op, "inline_logprob", False)


def _is_process(rv: Any) -> bool:
    """Recognise one draw of a normal whose covariance is a sum, like a kernel plus noise."""
    if type(rv.owner.op) is not MvNormalRV or rv.ndim != 1:
        return False
    large = (rv.type.shape[0] or np.inf) >= _LARGE_NORMAL
    return large and isinstance(op_of(rv.owner.inputs[-1]), Add)


def _log_density(rv: Any) -> Any:
    if _is_process(rv):
        mean, covariance = rv.owner.inputs[-2:]
        return GaussianDensity()(rv - mean, covariance)
    return own_log_density(rv, rv)
