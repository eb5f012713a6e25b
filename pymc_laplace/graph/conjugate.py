"""Integrate out, in closed form, each group's probabilities under a Beta or Dirichlet prior.

On the logit scale they are far from normal: a group with a count of zero has a tail as long as the
inverse of its concentration, which is itself a parameter.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random import basic as random

from pymc_laplace.backend.tracing import evaluate
from pymc_laplace.compat import has_own_transform, own_log_density


class Conjugate(NamedTuple):
    """An observed variable, its log density without its probabilities, and their posterior."""

    observed: Any
    log_density: Any
    posterior: Any


def _collapse(rv: Any, observed: Any, counts: Any) -> Conjugate:
    trials, prior = (
        observed.owner.op.dist_params(observed.owner)[0],
        rv.owner.op.dist_params(rv.owner),
    )
    if len(prior) == 2:
        marginal = pm.BetaBinomial.dist(*prior, trials, size=counts.shape)
        posterior = pm.Beta.dist(prior[0] + counts, prior[1] + trials - counts)
    else:
        marginal = pm.DirichletMultinomial.dist(trials, *prior, size=counts.shape[:-1])
        posterior = pm.Dirichlet.dist(prior[0] + counts)
    return Conjugate(observed, own_log_density(marginal, counts), posterior)


def find_conjugates(model: pm.Model, start: Mapping[Any, np.ndarray]) -> dict[Any, Conjugate]:
    """Return the variables with hyperparameters whose every element has one count of its own."""
    found = {}
    for observed in model.observed_RVs:
        op = observed.owner.op
        is_vector = isinstance(op, random.MultinomialRV)
        if not (is_vector or isinstance(op, random.BinomialRV)):
            continue
        rv, counts = op.dist_params(observed.owner)[1], model.rvs_to_values[observed]
        family = random.DirichletRV if is_vector else random.BetaRV
        if rv not in start or not isinstance(rv.owner.op, family) or has_own_transform(model, rv):
            continue
        others = [
            v for other in model.basic_RVs if other is not observed for v in other.owner.inputs
        ]
        is_private = rv not in set(ancestors(others + model.potentials))
        has_parents = not set(ancestors(rv.owner.inputs)).isdisjoint(start)
        groups = slice(-1 if is_vector else None)
        is_own = tuple(evaluate([counts.shape], {})[0])[groups] == start[rv].shape[groups]
        if is_private and has_parents and is_own:
            found[rv] = _collapse(rv, observed, counts)
    return found
