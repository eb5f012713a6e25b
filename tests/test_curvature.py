"""The structured curvature against the generic one, and that against PyMC and differences."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from scipy import sparse

import pymc_laplace as pml
from pymc_laplace.graph.assembly import Assembly
from pymc_laplace.graph.density import GraphDensity
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.problem import make_problem
from pymc_laplace.inference.density import Density

rng = np.random.default_rng(0)
ROWS = 400
X = rng.normal(size=(ROWS, 3))
BINARY, CLASSES, COUNTS = (
    rng.integers(2, size=ROWS),
    rng.integers(3, size=ROWS),
    rng.poisson(3, ROWS),
)
GROUP, ITEM = rng.integers(130, size=ROWS), rng.integers(7, size=ROWS)


def written(body):
    def build():
        with pm.Model() as model:
            body(X @ pm.Normal("beta", shape=3))
        return model

    return build


def effects(name, size):
    return pm.Normal(name, 0, pm.HalfNormal(f"{name}_sd"), shape=size)


def slopes(eta):
    chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
    lines = pm.MvNormal("lines", np.zeros(2), chol=chol, shape=(130, 2))
    pm.Normal("y", eta + lines[GROUP, 0] + lines[GROUP][:, 1] * X[:, 0], observed=COUNTS)


MODELS = {
    "logistic": lambda: pml.logistic_model(X, BINARY, weights=1.0 + COUNTS, offset=X[:, 0] ** 2),
    "binomial probit": lambda: pml.probit_model(X, COUNTS, trials=COUNTS + BINARY + 1),
    "softmax": lambda: pml.softmax_model(X, CLASSES, groups=ITEM),
    "sparse": lambda: pml.logistic_model(sparse.csr_array(X * (X > 0.5)), BINARY),
    "invprobit": written(lambda eta: pm.Bernoulli("y", pm.math.invprobit(eta), observed=BINARY)),
    "scale regression": written(
        lambda eta: pm.StudentT(
            "y",
            nu=pm.Gamma("nu", 5, 1),
            mu=eta,
            sigma=pt.exp(X @ pm.Normal("gamma", shape=3)),
            observed=COUNTS,
        )
    ),
    "ordered": written(
        lambda eta: pm.OrderedLogistic(
            "y",
            eta=eta,
            cutpoints=pm.Normal("cuts", [-1, 1], transform=pm.distributions.transforms.ordered),
            observed=CLASSES,
        )
    ),
    "crossed": written(
        lambda eta: pm.Poisson(
            "y", pt.exp(eta + effects("u", 130)[GROUP] + effects("v", 7)[ITEM]), observed=COUNTS
        )
    ),
    "interaction": written(
        lambda eta: pm.Bernoulli(
            "y", logit_p=eta + effects("cell", (7, 3))[ITEM, CLASSES], observed=BINARY
        )
    ),
    "slopes": written(slopes),
}


def field(eta):
    ring = np.roll(np.eye(130, dtype=int), 1, axis=0)
    areas = pm.HalfNormal("sd") * pm.ICAR("areas", W=ring + ring.T)
    pm.Poisson("y", pt.exp(eta + areas[GROUP]), observed=COUNTS)


BLOCKS = MODELS | {"field": written(field)}


@pytest.mark.parametrize("name", MODELS)
def test_structured_generic_and_differenced_agree(name):
    model = MODELS[name]()
    graph = ModelGraph(model, np.random.default_rng(0))
    point = graph.start + np.random.default_rng(1).normal(0, 0.3, graph.size)
    fast, generic = GraphDensity(graph), GraphDensity(graph, structured=False)
    assert list(fast.sums) == ["y"]
    found, expected = fast.expand(point), generic.expand(point)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9)
    differenced = Density.expand(generic, point).curvature
    np.testing.assert_allclose(expected.curvature, differenced, rtol=1e-5, atol=1e-5)

    logp = model.compile_logp(mode=Mode(linker="py", optimizer="fast_compile"))
    values = {b.name: point[b.at].reshape(b.start.shape) for b in graph.blocks}
    np.testing.assert_allclose(found.value, logp(values), rtol=1e-7)


@pytest.mark.parametrize("name", ["crossed", "slopes"])
def test_the_effects_curvature_is_sparse_and_the_same(name):
    graph = ModelGraph(MODELS[name](), np.random.default_rng(0), latent=None)
    inner = graph.extent(graph.hierarchy.effects + graph.hierarchy.coefficients)
    point = graph.start + np.random.default_rng(1).normal(0, 0.3, graph.size)
    found = GraphDensity(graph, inner).expand(point).curvature
    expected = GraphDensity(graph, structured=False).expand(point).curvature[:inner, :inner]
    assert found.nnz < 0.2 * inner**2
    np.testing.assert_allclose(found.toarray(), expected, atol=1e-9)


@pytest.mark.parametrize("name", ["crossed", "slopes", "field"])
def test_a_block_has_the_curvature_of_each_point_in_a_batch(name):
    graph = ModelGraph(BLOCKS[name](), np.random.default_rng(0), latent=None)
    block = make_problem(graph, integrate=True, insist=False).block
    points = graph.start[:, None] + np.random.default_rng(1).normal(0, 0.3, (graph.size, 2))
    assert len(block.entries[0]) < 0.1 * block.size**2
    found = block.expand(points)[2]
    np.testing.assert_allclose(Assembly(block._density, block.entries)(points)[2], found, atol=1e-5)
    for point, entries in zip(points.T, found.T, strict=True):
        lower = sparse.coo_array((entries, block.entries)).toarray()
        found = lower + np.tril(lower, -1).T + block.low_rank @ block.low_rank.T
        expected = GraphDensity(graph, structured=False).expand(point).curvature
        np.testing.assert_allclose(found, expected[: block.size, : block.size], atol=1e-5)
