"""Graphs are evaluated as PyMC evaluates them. tests/slow has the exhaustive comparisons."""

from itertools import product

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from differential import check_function, check_model, close, run
from pytensor.link.c.op import COp
from pytensor.raise_op import Assert
from pytensor.tensor.elemwise import Elemwise
from scipy import sparse, special, stats

import pymc_laplace as pml
from pymc_laplace.backend import fallback, loops
from pymc_laplace.backend.derivatives import NoDerivativeError, gradients
from pymc_laplace.backend.elementwise import where
from pymc_laplace.backend.opcodes import LOGICAL, TRANSLATIONS
from pymc_laplace.backend.program import Program
from pymc_laplace.backend.slots import Kernel, Slot
from pymc_laplace.backend.tape import Tape
from pymc_laplace.backend.tracing import evaluate
from pymc_laplace.backend.unrolling import Unrolled
from pymc_laplace.graph.draws import named_draws
from pymc_laplace.graph.model import ModelGraph

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 2)), RNG.normal(size=12)
GROUP = np.arange(12) % 3
VECTOR = np.array([0.4, 1.7, 1.1])
MATRIX = RNG.normal(size=(3, 3)) + 3 * np.eye(3)


def posterior(model, **options):
    values = pml.laplace_fit(model, random_seed=0, quiet=True, **options)["posterior"]
    return {name: a.to_numpy().reshape(-1, *a.shape[2:]) for name, a in values.data_vars.items()}


def graph_of(model):
    graph = ModelGraph(model, np.random.default_rng(0))
    return graph, pt.add(*(term.sum() for term in (graph.priors | graph.likelihoods).values()))


@pytest.fixture
def in_batches(monkeypatch):
    """Fail if any op that varies is run one point at a time."""
    lower = fallback.lower

    def constants_only(tracer, node, arguments):
        assert not any(slot.varies for slot in arguments), f"{node.op} has no kernel"
        return lower(tracer, node, arguments)

    monkeypatch.setattr(fallback, "lower", constants_only)


def spd(m, size=3):
    wide = pt.tile(m, (size // 3, size // 3))
    return wide @ wide.T / size + np.eye(size)


BATCHED = {
    "crossed clip": lambda m, v: pt.clip(m, v[1], v[0]),
    "ifelse": lambda m, v: pytensor.ifelse(v[0] > v[1], m**2, m**3),
    "product": lambda m, v: [m.prod(axis=1), pt.prod(m * np.tri(3))],
    "sort": lambda m, v: [m.sort(axis=0), m[v.argsort(), 1:], m[:, v.argmax()]],
    "interpolate": lambda m, v: pt.interp(v, [0.0, 1, 2], m[0]),
    "convolve": lambda m, v: [
        pt.signal.convolve1d(m.ravel(), v, mode=k) for k in ("full", "valid")
    ],
    "convolve rows": lambda m, v: pt.signal.convolve1d(v[:2], m),
    "vectorised": lambda m, v: pt.vectorize(
        lambda r, x: r[r.argmax()] * x[::-1].cumsum(), "(n),(n)->(n)"
    )(m, m.T),
    "vectorised diagonal": lambda m, v: pt.vectorize(pt.diag, "(n)->(n,n)")(m),
    "determinant": lambda m, v: [pt.linalg.det(m), pt.linalg.inv(m)],
    "solve": lambda m, v: [pt.linalg.solve(m, v), pt.linalg.solve(spd(m), m, assume_a="pos")],
    "symmetric solve": lambda m, v: pt.linalg.solve(spd(m), v, assume_a="sym"),
    "small factor": lambda m, v: pt.linalg.cholesky(spd(m) * v[:, None, None], lower=False),
    "large factor": lambda m, v: pt.linalg.cho_solve(
        (pt.linalg.cholesky(spd(m, 27)), True), pt.tile(v, (2, 9)), b_ndim=1
    ),
    "upper factor": lambda m, v: pt.linalg.cholesky(spd(m, 27), lower=False),
    "wide graph": lambda m, v: pt.linalg.cholesky(spd(m, 120)).sum(axis=0),
    "incomplete beta": lambda m, v: pt.betainc(v, v[:, None], pt.sigmoid(m)),
    "incomplete gamma": lambda m, v: [pt.gammainc(v, m**2), pt.gammaincc(v, m**2)],
    "counts plus a dispersion": lambda m, v: pt.gammaln(np.arange(40) % 4 + v[0]),
    "sparse product": lambda m, v: pytensor.sparse.dot(m, sparse.csr_matrix(np.eye(3, k=1))),
}


@pytest.mark.parametrize("name", BATCHED)
def test_common_ops_run_in_batches_and_match_pytensor(name, in_batches):
    assert check_function(BATCHED[name], MATRIX, VECTOR) is not None


def scan(*arguments, **options):
    return pytensor.scan(*arguments, **options, return_updates=False)


LOOPS = {
    "one lag": lambda m, v: scan(lambda y, s, a: pt.tanh(a * s) + y, [Y], [v[0]], [v[1]]),
    "two lags": lambda m, v: scan(
        lambda old, new, m: pt.sin(m @ new) - old / 2,
        outputs_info=[{"initial": m[:2], "taps": [-2, -1]}],
        non_sequences=[m / 3],
        n_steps=5,
    ),
    "no state": lambda m, v: scan(lambda row, v: pt.logsumexp(row * v), [m], None, [v]),
    "running sum": lambda m, v: scan(lambda row, s: [s + row, row**2], [m], [v, None]),
    "used sum": lambda m, v: scan(lambda row, s: [s + row, s**2], [m], [v, None]),
    "state forgotten": lambda m, v: scan(lambda y, s, a: [a * y, s], [Y], [v[0], None], [v[1]]),
    "one step": lambda m, v: scan(lambda s: s**2, outputs_info=[v], n_steps=1),
    "indices": lambda m, v: scan(lambda i, s, m: s * m[i, 0] / 3, [GROUP], [v], [m]),
    "forward algorithm": lambda m, v: scan(
        lambda y, s, m: pt.logsumexp(s[:, None] + m, axis=0) + y, [Y], [v], [m]
    ),
    "scatter": lambda m, v: scan(
        lambda s: pt.sin(s[[0, 0]].inc(s[1:])[2].set(s.prod())), outputs_info=[v], n_steps=4
    ),
    "nested": lambda m, v: scan(
        lambda row, s: scan(lambda x, t: pt.sin(t + x), [row], [s])[-1], [m], [v[0]]
    ),
}


@pytest.mark.parametrize("threshold", [0, np.inf], ids=["interpreted", "numpy"])
@pytest.mark.parametrize("name", LOOPS)
def test_loops_and_their_gradients_run_in_batches(name, threshold, in_batches, monkeypatch):
    monkeypatch.setattr(loops, "_WORTH_UNROLLING", threshold)
    assert check_function(LOOPS[name], MATRIX, VECTOR) is not None


@pytest.mark.parametrize("function", [*TRANSLATIONS, *LOGICAL], ids=lambda f: f.__name__)
def test_the_interpreter_agrees_with_numpy(function):
    values = [-np.inf, -800, -1.5, 0, 0.5, 1, 800, np.inf, np.nan]
    values = [False, True] if function in LOGICAL else values
    count = getattr(function, "nin", 3 if function is where else 1)
    arrays = np.array(list(product(values, repeat=count))).T
    tape = Tape(batch_ndim=1)
    inputs = [Slot(array, (), True) for array in arrays]
    with np.errstate(all="ignore"):
        result = tape.call(Kernel(function), inputs, op=Elemwise)
    tables = [*arrays[:, None], np.zeros((1, 1))]
    reads = [(i, 0) for i in range(count)]
    step = Unrolled(inputs, [result], tape.calls, batch_ndim=1)
    close(step(1, tables, reads, [(count, 0)], arrays.shape[1:], False)[-1][0], result.value, 1e-14)


def test_a_loop_is_differentiated_once_and_costs_what_its_steps_do():
    x = pt.dscalar()
    programs = []
    for steps in (10, 1000):
        last = scan(lambda s: pt.sin(s), outputs_info=[x], n_steps=steps)[-1]
        programs.append(Program({x: np.ones(2)}, {}, [last]))
    assert programs[1].cost > 50 * programs[0].cost
    with pytest.raises(NoDerivativeError):
        gradients(gradients(last, [x])[0], [x])


UNBATCHED = {
    "boolean index": lambda m, v: [m[m > v[0]].shape[0], m[m > v[0]].mean()],
    "range": lambda m, v: pt.arange(v[0] * 300).sum(),
    "sparse times a parameter": lambda m, v: pytensor.sparse.structured_dot(
        pytensor.sparse.as_sparse_variable(sparse.csr_matrix(np.eye(3, k=1))) * v[0], m
    ),
    "branches of two shapes": lambda m, v: pytensor.ifelse(v[0] > 0.4, v[v > 1], v[v > 0]).sum(),
}


@pytest.mark.parametrize("name", UNBATCHED)
def test_other_ops_go_to_pytensor(name):
    check_function(UNBATCHED[name], MATRIX, VECTOR)


def test_a_branch_that_is_never_taken_may_fail():
    flag = pytensor.shared(1.0)
    chosen = pytensor.ifelse(flag > 0, 2 * flag, Assert()(flag, flag < 0))
    assert evaluate([chosen], {}) == [2]


def test_an_increment_that_ignores_duplicates_keeps_the_last():
    y = pt.vector(shape=(3,))
    once = pt.inc_subtensor(pt.ones(2)[[1, 1, 0]], y, ignore_duplicates=True)
    close(evaluate([once], {y: VECTOR})[0], once.eval({y: VECTOR}, mode="FAST_COMPILE"))


def test_a_result_whose_shape_varies_is_refused():
    with pm.Model() as model:
        pm.Deterministic("above", pt.as_tensor(Y)[pt.gt(Y, pm.Normal("mu"))])
    with pytest.raises(pml.LaplaceError, match="shape"):
        posterior(model)


def test_an_assertion_stops_the_fit_or_rejects_the_point():
    with pm.Model() as model:
        size = pm.Data("size", 1.0)
        mu = Assert("size is negative")(pm.Normal("mu"), size > 0)
        pm.Normal("y", Assert()(mu, mu < 1), observed=0.0)
    graph, total = graph_of(model)
    assert np.isfinite(run(graph, [total], np.array([[0.0, 2.0]]))[0]).tolist() == [True, False]
    model.set_data("size", -1.0)
    with pytest.raises(AssertionError, match="size is negative"):
        posterior(model)


def mixture_of_invalid_rates():
    pm.ZeroInflatedPoisson("y", 0.6, pm.Normal("rate", 1, shape=3)[GROUP], observed=GROUP)


def unavailable_choices():
    utility = pt.where(np.arange(3) <= GROUP[:, None], X @ pm.Normal("b", shape=(2, 3)), -np.inf)
    pm.Categorical("y", logit_p=utility, observed=GROUP // 2)


def terms_of_unknown_length():
    w = pm.Normal("w", shape=3)
    terms = pt.signal.convolve1d(np.arange(14.0), w, mode="valid") + pt.repeat(w, np.r_[3, 4, 5])
    shifted = pt.roll(w[GROUP], 2) + pt.diff(pm.Normal("v", shape=13))
    pm.Normal("y", X @ w[:2] + terms + shifted, observed=Y)


def narrow_codes():
    pm.Normal("y", pm.Normal("z", shape=150)[pd.Categorical(GROUP).codes], observed=Y)


def named_group_effects():
    pm.modelcontext(None).add_coords({"row": range(12), "column": range(2), "group": range(3)})
    mu = pmd.Data("X", X, dims=("row", "column")).dot(pmd.Normal("b", dims="column"))
    mu += pmd.Normal("z", dims="group").isel(group=pmd.as_xtensor(GROUP, dims=("row",)))
    pmd.Normal("y", mu, 1, observed=pmd.as_xtensor(Y, dims=("row",)))


def gaussian_process():
    x = np.linspace(0, 5, 30)
    gp = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, pm.LogNormal("length")))
    gp.mean_func = pm.gp.mean.Constant(pm.Normal("level"))
    gp.marginal_likelihood("y", x[:, None], np.sin(x), sigma=pm.LogNormal("noise", 0, 0.3))


def hurdle():
    mu = pt.exp(X @ pm.Normal("b", shape=2) / 3)
    pm.HurdleNegativeBinomial("y", pm.Beta("psi", 2, 2), mu, pm.LogNormal("alpha"), observed=GROUP)


MODELS = [
    *(mixture_of_invalid_rates, unavailable_choices, terms_of_unknown_length, narrow_codes),
    *(named_group_effects, gaussian_process, hurdle),
]


@pytest.mark.parametrize("build", MODELS)
def test_density_and_derivatives_match_pymc(build, in_batches):
    with pm.Model() as model:
        build()
    check_model(model, spreads=(0.1, 1.5), gradient="only ours")


@pytest.mark.filterwarnings("ignore::pymc_laplace.LaplaceWarning")
@pytest.mark.parametrize("build", [narrow_codes, named_group_effects, gaussian_process, hurdle])
def test_single_precision_models_fit_as_double_ones_do(build):
    means = []
    for precision in ("float32", "float64"):
        with pytensor.config.change_flags(floatX=precision), pm.Model():
            build()
            fit = pml.laplace_fit(approximation="normal", draws=50, random_seed=0, quiet=True)
        means.append(fit["fit"]["mean_vector"].to_numpy())
    np.testing.assert_allclose(*means, atol=2e-3)


def test_no_fit_calls_a_cxx_compiler(monkeypatch):
    with pm.Model() as model:
        cov = np.array([[1, 0.3], [0.3, 2]]) * pm.HalfNormal("scale")
        pm.MvNormal("y", pm.Normal("mu", shape=2), cov, observed=X)
    monkeypatch.setattr(COp, "make_c_thunk", lambda op, *_: pytest.fail(f"{op} was compiled"))
    posterior(model)


def test_a_hand_written_logistic_is_a_sigmoid():
    with pm.Model() as model:
        p = pm.Deterministic("p", 1 / (1 + pt.exp(-pm.Flat("eta"))))
        pm.Bernoulli("y", p, observed=[0, 1])
    graph, total = graph_of(model)
    eta = np.array([[-900.0, 50, 900]])
    value, slope, shown = run(
        graph, [total, *gradients(total, graph.inputs), *graph.express([p])], eta
    )
    close([value, slope, shown], [-np.abs(eta[0]), -np.sign(eta[0]), special.expit(eta[0])])


def test_an_ordered_probit_keeps_its_curvature_at_an_outlier():
    with pm.Model() as model:
        cuts = pm.Normal("cuts", [-1, 1], transform=pm.distributions.transforms.ordered)
        pm.OrderedProbit("y", np.r_[Y, -30], cuts, observed=np.r_[GROUP, 2], compute_p=False)
    check_model(model, spreads=(0.1,))


def test_a_root_of_an_exact_zero_has_a_slope():
    spend = np.array([[0.0, 0.0], [1.0, 0.0], [2.0, 1.0]])
    with pm.Model() as model:
        stock = spend @ pm.Beta("decay", 2, 2) ** np.arange(2)
        pm.Normal(
            "y", stock ** pm.Beta("power", 2, 2) + pt.sqrt(stock) + stock**0.3, observed=VECTOR
        )
    graph, total = graph_of(model)
    assert np.isfinite(run(graph, gradients(total, graph.inputs), np.zeros((2, 2)), [total])).all()
    check_model(model, gradient="only ours")


def test_the_terms_compile_with_numba():
    with pm.Model() as model:
        pm.Bernoulli("y", pt.erfc(-pm.Flat("eta") / np.sqrt(2)) / 2, observed=1)
    graph, total = graph_of(model)
    function = pytensor.function(graph.inputs, [total, pt.grad(total, *graph.inputs)], mode="NUMBA")
    close(function(-40.0), [special.log_ndtr(-40.0), 40.02496885])


def test_random_variables_in_deterministics_are_drawn_afresh():
    with pm.Model() as model:
        mu = pm.Normal("mu", 3, 0.01)
        noise = pm.Deterministic("noise", pm.Normal.dist(0, 2))
        pm.Deterministic("twice", 2 * noise)
        pm.Deterministic("count", pm.Poisson.dist(mu))
        pm.Deterministic("walk", pm.AR.dist([1.0], 1, init_dist=pm.Normal.dist(mu), steps=3))
    draws = posterior(model)
    assert stats.kstest(draws["noise"], stats.norm(0, 2).cdf).pvalue > 1e-3
    close(draws["twice"], 2 * draws["noise"])
    assert [draws["count"].mean(), draws["count"].var()] == pytest.approx([3, 3], rel=0.1)
    assert draws["walk"].var(axis=0) == pytest.approx([1, 2, 3, 4], rel=0.1)


def test_a_random_density_is_refused():
    with pm.Model() as model:
        pm.Potential("noisy", pm.Normal("mu") * pm.Normal.dist())
    with pytest.raises(pml.LaplaceError, match="noisy depends on a random variable"):
        posterior(model)


@pytest.mark.filterwarnings("ignore:Data in y contains missing")
def test_missing_counts_and_unused_discrete_variables_are_drawn_afterwards():
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, 1)
        pm.Poisson("y", rate, observed=[3, np.nan, 5, 2])
        pm.Normal("next", pt.as_tensor([-5.0, 5.0])[pm.Bernoulli("side", 0.2)], 0.1)
    draws = posterior(model)
    # The posterior is Gamma(12, 4), which makes the missing count negative binomial.
    missing = draws["y"][:, 1]
    assert [missing.mean(), missing.var()] == pytest.approx(stats.nbinom(12, 0.8).stats(), rel=0.1)
    assert (draws["y"][:, [0, 2, 3]] == [3, 5, 2]).all()
    assert draws["side"].mean() == pytest.approx(0.2, abs=0.03)
    assert ((draws["next"] > 0) == draws["side"]).all()


def test_discrete_variables_with_named_dimensions_are_drawn_afterwards():
    with pm.Model(coords={"a": range(2)}) as model:
        count = pmd.Poisson("count", pmd.LogNormal("rate", dims="a"))
    graph = ModelGraph(model, RNG)
    assert graph.leaves == [count]
    drawn = named_draws(graph, [count], np.zeros((graph.size, 3000)), RNG)["count"]
    assert [drawn.mean(), drawn.var()] == pytest.approx([1, 1], rel=0.1)


def test_truncated_normals_are_left_out_of_the_fit_unless_they_are_ordered():
    with pm.Model() as model:
        mu = pm.Normal("mu")
        free = pm.TruncatedNormal("free", mu, lower=0)
        ordered = {"transform": pm.distributions.transforms.ordered, "initval": [1, 2]}
        pm.TruncatedNormal("ranked", mu, lower=0, shape=2, **ordered)
    assert ModelGraph(model, RNG, initvals={"free": 1.0}).leaves == [free]
