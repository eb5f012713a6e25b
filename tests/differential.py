"""Compare the traced graphs with what PyMC and PyTensor compute themselves."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph import graph_replace

from pymc_laplace.backend.derivatives import NoDerivativeError, gradients
from pymc_laplace.backend.program import Program
from pymc_laplace.graph.draws import named_draws
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.rows import find_rows

PYTHON = Mode(linker="py", optimizer="fast_compile")
POINTS = 4


def close(actual, expected, tolerance=1e-8):
    actual = np.broadcast_to(actual, np.shape(expected)).astype(float)
    np.testing.assert_allclose(actual, np.asarray(expected, float), tolerance, tolerance)


def run(graph, outputs, points, derivative_of=(), extra=None):
    """Evaluate at the points together, and check that each gives the same alone."""
    extra = extra or {}
    examples = graph.examples() | {variable: value[..., :2] for variable, value in extra.items()}
    program = Program(examples, graph.data, outputs, derivative_of)
    inputs = [*graph.split(points), *extra.values()]
    together = [np.broadcast_to(a, (*a.shape[:-1], points.shape[1])) for a in program(*inputs)]
    for alone, full in zip(program(*(a[..., -1:] for a in inputs)), together, strict=True):
        close(alone, full[..., -1:], 1e-5)
    return together


def flat(arrays):
    return np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])


def check_derivatives(graph, total, points, second=True):
    """Check the gradient against differences of the value, and Hessian products against both."""
    direction = np.random.default_rng(0).normal(size=points.shape)
    count, step = points.shape[1], 1e-5
    around = np.hstack([points, points + step * direction, points - step * direction])
    slopes = gradients(total, graph.inputs)
    value, *parts = run(graph, [total, *slopes], around, [total])
    (_, above, below), (slope, upper, lower) = np.split(value, 3), np.split(flat(parts), 3, axis=1)
    inside = np.isfinite(above - below)
    close((slope * direction).sum(axis=0)[inside], ((above - below) / (2 * step))[inside], 2e-4)
    if second:
        tangents = [variable.type() for variable in graph.inputs]
        along = sum((s * t).sum() for s, t in zip(slopes, tangents, strict=True))
        extra = dict(zip(tangents, graph.split(direction), strict=True))
        products = flat(run(graph, gradients(along, graph.inputs), points, [total], extra))
        close(products[:, inside], ((upper - lower) / (2 * step))[:, inside], 2e-3)
    assert slope.shape[1] == count
    return slope


def by_rows(graph, structure, point):
    """Add a term up from its linear predictors and its function of one row."""
    inputs = {}
    for predictor, pieces in structure.predictors.items():
        total = np.zeros((structure.rows, *predictor.type.shape[1:]))
        heads = run(graph, [piece.head for piece in pieces], point[:, None])
        for piece, head in zip(pieces, heads, strict=True):
            design, head = piece.design, head[..., 0]
            if design is not None and design.ndim == 2:
                head = (design @ head.reshape(len(head), -1)).reshape(-1, *head.shape[1:])
            total = total + (head[design] if np.ndim(design) == 1 else head)
        inputs[predictor] = total
    inputs = {
        variable: np.moveaxis(values, 0, -1).reshape(*variable.type.shape, -1)
        for variable, values in (inputs | structure.columns).items()
    }
    (rows,) = Program(inputs, {}, [structure.output.sum()])(*inputs.values())
    rest = run(graph, structure.rest, point[:, None])
    return np.broadcast_to(rows, structure.rows).sum() + sum(term.sum() for term in rest)


def check_model(model, spreads=(0.1, 3.0), second=True, gradient=True):
    """Compare a model's density, derivatives and Deterministics, near its start and far from it."""
    rng = np.random.default_rng(1)
    graph = ModelGraph(model, rng)
    spread = np.repeat(spreads, POINTS)
    points = graph.start[:, None] + spread * rng.normal(size=(graph.size, len(spread)))
    named = [
        {b.name: point[b.at].reshape(b.start.shape) for b in graph.blocks} for point in points.T
    ]
    total = pt.add(*(term.sum() for term in (graph.priors | graph.likelihoods).values()))
    density = model.compile_logp(mode=PYTHON)
    expected = np.array([density(point) for point in named])
    assert np.isfinite(expected[:POINTS]).all()

    # NaN and -inf both reject a point.
    def rejected(values):
        return np.where(np.isnan(values), -np.inf, values)

    close(rejected(run(graph, [total], points)[0]), rejected(expected), 1e-7)
    for term in graph.likelihoods.values():
        if structure := find_rows(term, graph.inputs, graph.data):
            whole = run(graph, [term.sum()], points)[0]
            close(
                rejected(np.array([by_rows(graph, structure, p) for p in points.T])),
                rejected(whole),
            )

    if gradient:
        slope = check_derivatives(graph, total, points[:, :POINTS], second)
        if gradient != "only ours":
            theirs = model.compile_dlogp([block.rv for block in graph.blocks], mode=PYTHON)
            close(slope[:, 0], theirs(named[0]), 1e-5)

    variables = model.free_RVs + model.deterministics
    outputs = model.replace_rvs_by_values(variables)
    values = model.compile_fn(
        outputs, inputs=model.value_vars, on_unused_input="ignore", mode=PYTHON
    )
    drawn = named_draws(graph, variables, points, rng)
    for ours, theirs in zip(drawn.values(), values(named[1]), strict=True):
        close(ours[1], theirs)


def check_function(function, *values):
    """Compare a function of tensors with PyTensor near the given values, with its derivatives."""
    with pm.Model() as model:
        inputs = [pm.Flat(f"x{i}", shape=np.shape(v), initval=v) for i, v in enumerate(values)]
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    rng = np.random.default_rng(2)
    graph = ModelGraph(model, rng)
    points = graph.start[:, None] + 0.01 * rng.normal(size=(graph.size, POINTS))
    plain = [variable.type() for variable in inputs]
    copies = graph_replace(outputs, dict(zip(inputs, plain, strict=True)), strict=False)
    reference = pytensor.function(plain, copies, mode=Mode("py", None), on_unused_input="ignore")
    expressed = graph.express(outputs)
    ours = run(graph, expressed, points)
    for at in range(POINTS):
        expected = reference(*(a[..., at] for a in graph.split(points)))
        for own, other in zip(ours, expected, strict=True):
            assert own.shape[:-1] == np.shape(other)
            close(own[..., at], other)

    pairs = zip(expressed, ours, strict=True)
    real = [(v, a) for v, a in pairs if a.dtype.kind == "f" and np.isfinite(a).all()]
    terms = [
        (pt.sin(v / (1 + np.abs(a).max(initial=0))) * rng.normal(size=a.shape[:-1])).sum()
        for v, a in real
    ]
    for second in (True, False) if terms else ():
        try:
            return check_derivatives(graph, sum(terms), points, second)
        except NoDerivativeError:
            continue
    return None
