"""Choose between fitting a model's variables together and integrating its effects out."""

from contextlib import nullcontext, suppress

import numpy as np

from pymc_laplace.graph.density import GraphTarget
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.inference.mode import NoModeError
from pymc_laplace.inference.posterior import Posterior, Request, fit_joint, fit_nested, locate
from pymc_laplace.inference.precision import MAX_DENSE_SIZE, require_small

# The marginal's curvature takes a number of inner searches that grows with the square of this.
_MAX_HYPERPARAMETERS = 12
# The search for other modes of a hierarchy works on its dense joint curvature.
_MAX_SEARCHED_SIZE = 1000


def _is_mixed_model(graph: ModelGraph, target: GraphTarget) -> bool:
    """Tell whether the hyperparameters are all constrained, as scales are, and the rest concave."""
    outer = [block.rv for block in graph.blocks if block.at.start >= (target.inner or 0)]
    return all(graph.model.rvs_to_transforms[rv] for rv in outer) and target.is_concave


def infer(graph: ModelGraph, request: Request, insist: bool) -> tuple[Posterior, GraphTarget]:
    """Return the posterior and the target it came from. `insist` forbids the joint route."""
    hierarchy = graph.hierarchy
    effects = graph.extent(hierarchy.effects)
    inner = effects + graph.extent(hierarchy.coefficients)
    largest = max(graph.blocks, key=lambda block: block.start.size * (block.at.start >= effects))
    remedy = "Use fewer columns, or name group effects in latent=."
    require_small(graph.size - effects, f"parameters (most in {largest.name})", remedy)
    insist = insist or graph.size > MAX_DENSE_SIZE
    if effects and (insist or graph.size - inner <= _MAX_HYPERPARAMETERS):
        target = GraphTarget(graph, inner)
        if target.angles and not insist:
            return _together(graph, request)
        if not (insist or graph.size > _MAX_SEARCHED_SIZE or _is_mixed_model(graph, target)):
            with suppress(NoModeError):
                joint = GraphTarget(graph)
                bounded, modes = locate(joint, graph.start, request)
                if len(modes) > 1:
                    return fit_joint(bounded, modes, request).without(effects), joint
        sizes = [block.start.size for block in graph.blocks]
        priority = np.repeat(range(len(sizes)), sizes)[:inner]
        # Standardised effects may have a joint mode even where the inner search fails.
        with nullcontext() if insist else suppress(NoModeError):
            return fit_nested(target, graph.start, priority, effects, request), target
    return _together(graph, request)


def _together(graph: ModelGraph, request: Request) -> tuple[Posterior, GraphTarget]:
    joint = GraphTarget(graph)
    posterior = fit_joint(*locate(joint, graph.start, request), request)
    return posterior.without(graph.extent(graph.hierarchy.effects)), joint
