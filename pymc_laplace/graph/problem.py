"""Put a model's graph, and what can be proved of it, in the form that the inference takes."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from pytensor.graph.traversal import ancestors

from pymc_laplace.backend.program import Program
from pymc_laplace.backend.tracing import evaluate
from pymc_laplace.graph.block import GraphBlock
from pymc_laplace.graph.convexity import form_of
from pymc_laplace.graph.density import GraphDensity
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.narrow import narrow, seen_size
from pymc_laplace.graph.prior import prior_points
from pymc_laplace.graph.roles import is_improper, is_zero_sum
from pymc_laplace.graph.rows import is_lazy
from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Problem
from pymc_laplace.inference.linalg.dense import require_small


def _at_start(graph: ModelGraph) -> Callable[[Any], Any]:
    """Return a function for a variable's value at the start; None if that would read Dask data."""

    @cache
    def value(variable: Any) -> Any:
        if (constant := getattr(variable, "data", None)) is not None:
            return constant
        leaves = set(ancestors([variable]))
        if any(is_lazy(graph.data.get(leaf)) for leaf in leaves):
            return None
        if leaves.isdisjoint(graph.inputs):
            return evaluate([variable], graph.data)[0]
        return Program(graph.examples(), graph.data, [variable])(*graph.examples().values())[0]

    return value


def _coordinates(graph: ModelGraph, test: Callable[[Any], bool]) -> list[int]:
    return [i for b in graph.blocks if test(b) for i in range(b.at.start, b.at.stop)]


def _block_size(graph: ModelGraph, integrate: bool, insist: bool) -> int:
    """Return how many leading coordinates to integrate out."""
    hierarchy = graph.hierarchy
    effects = graph.extent(hierarchy.effects)
    largest = max(graph.blocks, key=lambda block: block.start.size * (block.at.start >= effects))
    remedy = "Use fewer columns, or name group effects in latent=."
    require_small(graph.size - effects, f"parameters (most in {largest.name})", remedy)
    # With no hyperparameter, the last coordinate stands in for one.
    inner = min(effects + graph.extent(hierarchy.coefficients), graph.size - 1)
    if not effects or graph.size > settings.MAX_DENSE_SIZE or insist:
        return inner * bool(effects)
    # A scale for every effect, as under a horseshoe, leaves a marginal no simpler than the whole.
    gains = graph.size - inner <= max(settings.CORNER_SIZE, min(settings.MARGINAL_SIZE, inner / 2))
    has_angles = any(block.name.endswith("_circular__") for block in graph.blocks)
    return inner * (integrate and gains and not has_angles)


def make_problem(graph: ModelGraph, integrate: bool, insist: bool) -> Problem:
    """Describe the model's posterior, with its effects as a block if asked and if that helps.

    `insist` keeps the block regardless, for a textbook approximation with named effects.
    """
    inner = _block_size(graph, integrate, insist)
    density, value = GraphDensity(graph, inner or None), _at_start(graph)
    inputs = [block.input for block in graph.blocks if block.at.start < (inner or graph.size)]
    # A zero-sum normal checks its sum, which looks like a wall, but its transform keeps it zero.
    normals = {
        b.rv.name: -(b.input**2)
        for b in graph.blocks
        if b.name.endswith("_zerosum__") and is_zero_sum(b.rv)
    }
    form = form_of([*(graph.priors | normals).values(), *graph.likelihoods.values()], inputs, value)
    is_wide = not inner and 0 < seen_size(list(density.sums.values())) <= graph.size / 2
    is_wide = is_wide and form.concave and not density.is_lazy
    is_wide = is_wide and form_of([density.rest], inputs, value).degree <= 2
    is_wide = is_wide and form_of(density.head_graphs, inputs, value).degree <= 1
    return Problem(
        density,
        graph.start,
        partial(prior_points, graph),
        log_concave=form.concave,
        block=GraphBlock(density, form.degree <= 2) if inner else None,
        only_scales=bool(inner) and graph.hierarchy.only_scales,
        improper=_coordinates(graph, lambda block: is_improper(block.rv)),
        angles=_coordinates(graph, lambda block: block.name.endswith("_circular__")),
        narrow=partial(narrow, density) if is_wide else None,
    )
