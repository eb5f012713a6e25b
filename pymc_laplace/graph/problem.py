"""Put a model's graph, and what can be proved of it, in the form that the inference takes."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from pytensor.graph.traversal import ancestors

from pymc_laplace.backend.program import Program
from pymc_laplace.backend.tracing import evaluate
from pymc_laplace.graph.block import GraphBlock
from pymc_laplace.graph.convexity import Form, form_of
from pymc_laplace.graph.density import GraphDensity
from pymc_laplace.graph.model import Block, ModelGraph
from pymc_laplace.graph.narrow import narrow, seen_size
from pymc_laplace.graph.prior import prior_points
from pymc_laplace.graph.roles import is_improper, is_zero_sum, shapes_predictor
from pymc_laplace.graph.rows import is_lazy
from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Problem
from pymc_laplace.inference.linalg.dense import require_small
from pymc_laplace.inference.optimize.newton import Mode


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
    problem = _describe(graph, _block_size(graph, integrate, insist))
    if problem.block:
        return problem
    density, value = problem.density, _at_start(graph)
    assert isinstance(density, GraphDensity)
    if not problem.log_concave:
        is_many = graph.size > settings.COVERED_SIZE and not (
            graph.hierarchy.effects or problem.angles
        )
        linear = _linear_blocks(graph, value) if is_many else []
        return replace(problem, simplify=partial(_apart, graph, linear)) if linear else problem
    if density.is_lazy or not 0 < seen_size(list(density.sums.values())) <= graph.size / 2:
        return problem
    forms = (form_of(terms, graph.inputs, value) for terms in ([density.rest], density.head_graphs))
    is_normal = all(form.degree <= most for form, most in zip(forms, (2, 1), strict=True))
    return replace(problem, simplify=partial(narrow, density)) if is_normal else problem


def _form(graph: ModelGraph, blocks: list[Block], value: Callable) -> Form:
    # A zero-sum normal checks its sum, which looks like a wall, but its transform keeps it zero.
    zero_sums = (b for b in graph.blocks if b.name.endswith("_zerosum__") and is_zero_sum(b.rv))
    terms = graph.priors | {b.rv.name: -(b.input**2) for b in zero_sums} | graph.likelihoods
    return form_of(list(terms.values()), [block.input for block in blocks], value)


def _describe(graph: ModelGraph, inner: int) -> Problem:
    density = GraphDensity(graph, inner or None)
    form = _form(
        graph, [b for b in graph.blocks if b.at.start < (inner or graph.size)], _at_start(graph)
    )
    return Problem(
        density,
        graph.start,
        partial(prior_points, graph),
        log_concave=form.concave,
        block=GraphBlock(density, form.degree <= 2) if inner else None,
        only_scales=bool(inner) and graph.hierarchy.only_scales,
        improper=_coordinates(graph, lambda block: is_improper(block.rv)),
        angles=_coordinates(graph, lambda block: block.name.endswith("_circular__")),
    )


def _linear_blocks(graph: ModelGraph, value: Callable) -> list[Block]:
    """Return the coefficients of a curve that is log-concave given a few shape parameters.

    Without them, few enough dimensions are left for draws from the prior to cover.
    """
    linear: list[Block] = []
    for block in sorted(graph.blocks, key=lambda block: (-block.start.size, block.name)):
        if graph.transforms[block.rv] is None and _form(graph, [*linear, block], value).concave:
            linear.append(block)
    others = [block.rv for block in graph.blocks if block not in linear]
    is_few = graph.extent(others) <= 2 * settings.COVERED_SIZE and linear
    return (
        linear if is_few and shapes_predictor(graph.model, others, [b.rv for b in linear]) else []
    )


def _apart(graph: ModelGraph, linear: list[Block], mode: Mode) -> tuple[Problem, Callable]:
    """Return the problem with those coefficients first, as its block, and the way back."""
    blocks = linear + [block for block in graph.blocks if block not in linear]
    order, moved = np.r_[*(block.at for block in blocks)], copy(graph)
    edges = pairwise(accumulate((block.start.size for block in blocks), initial=0))
    moved.blocks = [replace(b, at=slice(*ends)) for b, ends in zip(blocks, edges, strict=True)]
    moved.inputs, moved.start = [block.input for block in blocks], mode.point[order]
    moved.hierarchy = replace(graph.hierarchy, only_scales=False)
    problem = _describe(moved, graph.extent(block.rv for block in linear))
    return problem, lambda points, _: points[np.argsort(order)]
