"""The inference on plain NumPy densities, with no model in sight."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from oracles import assert_close_to_posterior, assert_matches_distribution
from scipy import signal, sparse, stats

from pymc_laplace.inference.density import Cost, Density, Problem
from pymc_laplace.inference.diagnostics.accuracy import chain_diagnostics, shortfall
from pymc_laplace.inference.diagnostics.weights import normalised, pareto_k
from pymc_laplace.inference.linalg.sparse import Elimination, Factors
from pymc_laplace.inference.optimize.marginal import Marginal
from pymc_laplace.inference.optimize.newton import NoMode
from pymc_laplace.inference.pipeline import infer
from pymc_laplace.inference.samplers.hmc import hmc
from pymc_laplace.inference.samplers.nuts import nuts
from pymc_laplace.inference.samplers.sample import Failure, Request
from pymc_laplace.inference.transforms.base import Affine, Composed, TransformedDensity
from pymc_laplace.inference.transforms.metric import Metric
from pymc_laplace.inference.transforms.skew import Skew
from pymc_laplace.inference.transforms.tails import PowerTails, SinhTails


@pytest.fixture(autouse=True)
def _quiet_arithmetic():
    with np.errstate(all="ignore"):
        yield


class Plain(Density):
    def __init__(self, size, function, slope=None):
        self.size, self.cost, self._function, self._slope = size, Cost(1e5, 1e3), function, slope

    def log_density(self, points):
        return self._function(points)

    def gradient(self, points):
        return (
            (self._function(points), self._slope(points))
            if self._slope
            else super().gradient(points)
        )


def request(seed=0):
    return Request(4000, np.random.default_rng(seed))


def solve(density, spread, centre=0.0, seed=0, **known):
    def prior(count, rng):
        return centre + spread * rng.standard_normal((density.size, count))

    problem = Problem(density, np.full(density.size, centre), prior, **known)
    return infer(lambda _: problem, request(seed))


def gammas(size, shape):
    """The logs of independent gamma variables."""
    return Plain(size, lambda x: (shape * x - np.exp(x)).sum(axis=0), lambda x: shape - np.exp(x))


@pytest.mark.parametrize("seed", range(3))
def test_a_curved_ridge_has_its_moments_and_its_mass(seed):
    banana = Plain(2, lambda x: stats.norm.logpdf(x[0]) + stats.norm.logpdf(x[1], x[0] ** 2, 0.1))
    sample = solve(banana, 3, seed=seed).outcome
    assert_close_to_posterior(sample.points.T, [0, 1], np.sqrt([1, 2.01]))
    assert abs(sample.evidence.value) < 0.05


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-6, 0), (1e5, -3e8)])
def test_a_narrow_far_mode_is_found_in_any_units(unit, origin):
    def function(x):
        z = (x[0] - origin) / unit
        return np.logaddexp(stats.norm.logpdf(z, 0, 1), stats.norm.logpdf(z, 17, 0.05) + np.log(3))

    posterior = solve(Plain(1, function), 10 * unit, float(origin))
    assert len(posterior.located.survey.modes) == 2
    assert (posterior.outcome.points > origin + 10 * unit).mean() == pytest.approx(0.75, abs=0.02)


def test_unequal_modes_in_many_dimensions_are_weighted_by_their_masses():
    def parts(x):
        return np.stack([stats.norm.logpdf(x, -2, 1).sum(0), stats.norm.logpdf(x, 2, 1).sum(0) + 1])

    def slope(x):
        return 2 * np.tanh(np.diff(parts(x), axis=0) / 2) - x

    sample = solve(Plain(60, lambda x: np.logaddexp(*parts(x)), slope), 3).outcome
    assert (sample.points.mean(axis=0) > 0).mean() == pytest.approx(1 / (1 + np.exp(-1)), abs=0.02)
    assert sample.evidence.value == pytest.approx(np.log1p(np.e), abs=0.05)


def test_chains_on_each_skewed_mode_are_mixed_by_their_masses():
    others = gammas(50, 1.5)

    def parts(x):
        return np.stack([stats.norm.logpdf(x[0], -8, 1), stats.norm.logpdf(x[0], 8, 0.5) + 1])

    def slope(x):
        return np.vstack([np.where(x[0] < 8 / 3, -8 - x[0], 4 * (8 - x[0])), others.force(x[1:])])

    density = Plain(51, lambda x: np.logaddexp(*parts(x)) + others.log_density(x[1:]), slope)
    sample = solve(density, np.r_[8, np.ones(50)][:, None]).outcome
    assert sample.method in ("hamiltonian moves", "NUTS")
    assert (sample.points[0] > 0).mean() == pytest.approx(1 / (1 + np.exp(-1)), abs=0.04)


def test_a_density_that_never_falls_is_refused_if_its_prior_is_flat():
    plateau = Plain(1, lambda x: np.logaddexp(-(x[0] ** 2) / 2, -3))
    assert isinstance(solve(plateau, np.nan, improper=[0]), NoMode)


@pytest.mark.parametrize("size", [20, 300])
def test_chains_draw_from_a_skewed_density(size):
    scaling = Metric(np.zeros(size), np.ones(size), np.zeros((size, 0)), np.eye(0))
    run = hmc(TransformedDensity(gammas(size, 2), scaling), np.zeros(size), False, request())
    sample = next(sample for needed, sample in run if not needed)
    assert_matches_distribution(sample.points[:20].T, stats.loggamma(2))
    total = stats.norm(size * stats.loggamma(2).mean(), np.sqrt(size) * stats.loggamma(2).std())
    assert_matches_distribution(sample.points.sum(axis=0), total)
    assert sample.r_hat < 1.01


def test_nuts_draws_from_a_skewed_density():
    sample = nuts(gammas(3, 2), np.random.default_rng(0).normal(size=(3, 100)), request())
    assert_matches_distribution(sample.points.T, stats.loggamma(2))
    expected = gammas(3, 2).log_density(sample.points)
    np.testing.assert_allclose(sample.stats["lp"], expected, atol=1e-9)


def test_nuts_reports_chains_that_disagree_with_its_draws():
    wells = Plain(1, lambda x: -((np.abs(x[0]) - 50) ** 2) / 2, lambda x: 50 * np.sign(x) - x)
    outcome = nuts(wells, np.array([[-50.0, 50.0] * 8]), request())
    assert isinstance(outcome, Failure)
    assert outcome.sample.r_hat > 2


@pytest.mark.parametrize("seed", range(3))
def test_transforms_report_their_own_jacobian_and_gradient(seed):
    rng = np.random.default_rng(seed)
    offsets = np.hstack([np.eye(3), -np.eye(3)]) * 3
    basis = np.linalg.qr(rng.normal(size=(3, 2)))[0]
    transform = Affine(rng.normal(size=3), rng.normal(size=(3, 3)))
    for first in (
        Skew(rng.uniform(-0.7, 0.7, (3, 3, 1))),
        SinhTails(rng.normal(size=(3, 2)), np.array([[True, False], [True, True]])),
        PowerTails(offsets, rng.uniform(1, 8, 6)),
        Metric(rng.normal(size=3), rng.uniform(0.5, 1, 3), basis, np.array([[1, 0.3], [0.3, 0.5]])),
    ):
        transform = Composed(first, transform)
    z, slope = rng.normal(size=(2, 3, 1))
    here, up, down = (transform.forward(z + step * np.eye(3)) for step in (0, 1e-6, -1e-6))
    jacobian = (up.points - down.points) / 2e-6
    np.testing.assert_allclose(here.log_jacobian, np.linalg.slogdet(jacobian)[1], atol=1e-6)
    expected = slope[:, 0] @ jacobian + (up.log_jacobian - down.log_jacobian) / 2e-6
    np.testing.assert_allclose(transform.forward(z).pullback(slope)[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_sparse_factors_are_those_of_the_dense_matrices(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(150, 400))
    design = sparse.random_array((size, size), density=(1.2 if seed % 2 else 5) / size, rng=rng)
    units = 10.0 ** rng.uniform(-4, 4, (size, 1))
    matrices = [units * (design.T @ design + k * np.eye(size)) * units.T for k in (1, 0.1, -1)]
    entries, low_rank = np.nonzero(np.tril(matrices[0])), units * rng.normal(size=(size, seed % 3))
    plan = Elimination(size, entries)
    assert seed % 2 or plan.count < size  # the fuller patterns end in a dense block
    values = np.stack([matrix[entries] for matrix in matrices], axis=1)
    batch, vectors = Factors(plan, values, low_rank), rng.normal(size=(size, 3)) * units
    assert np.isnan(batch.log_det[2])
    for number, matrix in enumerate(matrices[:2]):
        whole = matrix + low_rank @ low_rank.T
        root = Factors(plan, values[:, [number]], low_rank).colour(np.eye(size))
        np.testing.assert_allclose(root.T @ whole @ root, np.eye(size), atol=1e-8)
        np.testing.assert_allclose(batch.log_det[number], np.linalg.slogdet(whole)[1])
        found = whole @ batch.solve(vectors)[:, number]
        np.testing.assert_allclose(found / units[:, 0], (vectors / units)[:, number], atol=1e-7)


def test_a_lattices_factor_grows_little_faster_than_its_nodes():
    def stored(side):
        line = sparse.eye_array(side) + sparse.eye_array(side, k=-1)
        lattice = sparse.kronsum(line, line).tocoo()
        return Elimination(side**2, lattice.coords).stored

    assert stored(80) < 7 * stored(40)


class Means(Density):
    """x ~ N(0, exp(h)²) and y ~ N(x, 1), with each h shared by a few x; its own block, too."""

    def __init__(self, hyperparameters):
        self.y = np.random.default_rng(0).normal(0, 2, (5 * hyperparameters, 1))
        self.size, self.cost = 6 * hyperparameters, Cost(1e5, 1e3)

    def gradient(self, points):
        x, h = np.split(points, [len(self.y)])
        z = x * np.exp(-np.repeat(h, 5, axis=0))
        value = -(z**2 + (x - self.y) ** 2).sum(axis=0) / 2 - 5 * h.sum(axis=0)
        by_h = (z**2).reshape(len(h), 5, -1).sum(axis=1) - 5
        return value, np.vstack([self.y - x - z * np.exp(-np.repeat(h, 5, axis=0)), by_h])

    def log_density(self, points):
        return self.gradient(points)[0]


class MeansBlock:
    def __init__(self, density):
        self.density, self.size, self.cost = density, len(density.y), density.cost
        self.entries, self.low_rank = (np.arange(self.size),) * 2, np.zeros((self.size, 0))

    def gradient(self, points):
        values, gradients = self.density.gradient(points)
        return values, gradients[: self.size]

    def expand(self, points):
        return *self.gradient(points), 1 + np.exp(-2 * np.repeat(points[self.size :], 5, axis=0))


@pytest.mark.parametrize("count", [2, 30])
def test_a_gaussian_blocks_marginal_and_its_derivatives_are_exact(count):
    joint = Means(count)
    marginal = Marginal(joint, MeansBlock(joint), np.zeros(joint.size), np.ones(count))

    def exact(h):
        sd = np.sqrt(1 + np.exp(2 * np.repeat(h, 5, axis=0)))
        return stats.norm.logpdf(joint.y, 0, sd).sum(axis=0) + len(joint.y) * np.log(2 * np.pi)

    point = np.linspace(0, 1, count)
    expected = Plain(count, exact).expand(point)
    for found, wanted in zip(marginal.expand(point), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=0.02)
    np.testing.assert_allclose(marginal.force(point[:, None])[:, 0], expected.gradient, atol=1e-6)


@pytest.mark.parametrize("sd", [0.3, 1, 3])
def test_pareto_k_is_arvizs(sd):
    log_weights = np.random.default_rng(0).normal(0, sd, 3000)
    expected = array_stats.psislw(-log_weights)[1]
    assert pareto_k(normalised(log_weights)) == pytest.approx(expected, abs=0.02)


def test_the_rule_asks_more_of_more_quantities_and_nothing_of_a_biased_stage():
    assert shortfall([0.5]) <= 1 < shortfall([0.5] * 100)
    assert shortfall([0.6] * 10_000) <= 1 < shortfall([0.3])
    assert shortfall(bias=0.03) <= 1 < shortfall(bias=0.05)


def test_chains_are_judged_by_their_slowest_combination():
    rng = np.random.default_rng(0)
    slow = signal.lfilter([np.sqrt(1 - 0.95**2)], [1, -0.95], rng.normal(size=(260, 64)), axis=0)
    draws = rng.normal(size=(200, 60, 64)) + 0.15 * rng.choice([-1, 1], (200, 1, 1)) * slow[200:]
    shares, _ = chain_diagnostics(draws)
    assert np.median(shares) > 0.6 > 0.1 > shares[-1]
