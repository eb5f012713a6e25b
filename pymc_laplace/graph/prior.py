"""Draws from a model's prior, on the flat coordinates that it is fitted in."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.transforms import Ordered
from pytensor.tensor.random.basic import StudentTRV

from pymc_laplace.backend.slots import Slot, batched
from pymc_laplace.backend.tracing import Tracer
from pymc_laplace.graph import roles
from pymc_laplace.graph.model import Block, ModelGraph
from pymc_laplace.graph.start import seeded

# PyMC draws correlation matrices one at a time, each in the time of a thousand other draws.
_SLOW_DRAWS = 128


def prior_points(graph: ModelGraph, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw the free variables from their priors, parents first.

    Returns
    -------
    numpy.ndarray
        One point per column; fewer than `count` if they are slow to draw. A variable that cannot
        be drawn, such as a `pm.Flat`, has rows of NaN, as do single draws that fail or fall outside
        a transform's range. Their descendants are drawn given the starting value.
    """
    by_variable = {block.rv: block for block in graph.blocks}
    blocks = [by_variable[rv] for rv in graph.model.free_RVs if rv in by_variable]
    if any("LKJ" in type(roles.family(block.rv)).__name__ for block in blocks):
        count = min(count, _SLOW_DRAWS)
    draws = graph.express([_draw(graph, block) for block in blocks])
    tracer = Tracer({None: np.zeros(count)}, graph.data | seeded(draws, rng), batch_ndim=1)
    starts = {b: np.broadcast_to(b.start[..., None], (*b.start.shape, count)) for b in blocks}
    tracer.slots |= {b.input: Slot(starts[b], b.start.shape, True) for b in blocks}

    points = np.full((graph.size, count), np.nan)
    for block, draw in zip(blocks, draws, strict=True):
        try:
            (slot,) = tracer.trace([draw])
        except (NotImplementedError, ValueError):  # PyMC's ways to say that it has no sampler
            continue
        values = np.broadcast_to(batched(slot, 1), starts[block].shape)
        finite = np.isfinite(values)
        points[block.at] = np.where(finite, values, np.nan).reshape(-1, count)
        tracer.slots[block.input] = Slot(np.where(finite, values, starts[block]), slot.shape, True)
    return points


def _draw(graph: ModelGraph, block: Block) -> Any:
    """Return a fresh draw of a block's coordinates, as a graph of the model's other variables."""
    rv, transform = block.rv, graph.transforms[block.rv]
    if rv in graph.hierarchy.standardised:
        source = {
            "size": block.start.shape,
            "rng": pt.random.shared_rng(seed=0),
            "return_next_rng": True,
        }
        if isinstance(roles.family(rv), StudentTRV):
            return pt.random.t(roles.parameters_of(rv)[0], 0.0, 1.0, **source)[1]
        return pt.random.normal(0.0, 1.0, **source)[1]
    draw = rv.owner.clone().outputs[rv.index]
    own = graph.model.rvs_to_transforms[rv]
    for part in getattr(own, "transform_list", [own]):
        if isinstance(part, Ordered):
            draw = pt.sort(draw, axis=-1)[..., :: 1 if part.ascending else -1]
    return draw if transform is None else transform.forward(draw, *rv.owner.inputs)
