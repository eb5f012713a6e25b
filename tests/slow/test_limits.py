"""Long tails that take a while to reach, and inputs too large for the machine."""

import tracemalloc

import numpy as np
import pymc as pm
import pytest
from oracles import assert_matches_grid, fit, flat, logistic_data
from scipy import special, stats

import pymc_laplace as pml
from pymc_laplace.graph import memory


def test_the_size_of_a_population_whose_members_differ_in_how_easily_they_are_seen():
    sightings = np.array([150, 22, 15, 9, 5])
    with pm.Model() as model:
        ease = pm.Normal("mean", -1, 1) + pm.Uniform("sd", 0, 3) * pm.Normal("own", shape=201)
        seen = np.repeat(range(5), sightings)
        pm.ZeroInflatedBinomial("y", pm.Uniform("real"), 4, pm.math.sigmoid(ease), observed=seen)
    mean, sd, real = np.ogrid[-5:2:100j, 0.015:2.985:100j, 0.005:0.995:100j]
    nodes, weights = special.roots_hermitenorm(60)
    chance = special.expit(mean[..., None] + sd[..., None] * nodes)
    density = -((mean + 1) ** 2) / 2
    for times, animals in enumerate(sightings):
        share = stats.binom.pmf(times, 4, chance) @ weights / weights.sum()
        density = density + animals * np.log(real * share + (1 - real) * (times == 0))
    assert_matches_grid(flat(fit(model), "real"), real, density)


@pytest.mark.parametrize("cause", ["beta", "p", "z"])
def test_a_result_too_large_for_memory_is_refused_with_its_variable(cause, monkeypatch):
    monkeypatch.setattr(memory, "_available", lambda: 1e9)
    X, y = logistic_data(50_000, 2)
    model = pml.probit_model(X, y, latent=cause == "z")
    if cause == "p":
        pm.Deterministic("p", pm.math.invprobit(X @ model["beta"][1:]), model=model)
    with pytest.raises(pml.LaplaceError, match=rf"'{cause}'.*draws=.*var_names="):
        fit(model, draws=10**7 if cause == "beta" else 1000)
    assert set(fit(model, var_names=["beta"]).posterior) == {"beta"}


def test_effects_that_are_left_out_are_never_all_held():
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(0, 0.7, (20_000, 1)), 1, (20_000, 8))
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("effect", 0, pm.HalfNormal("sd"), shape=(20_000, 1)), observed=y)
    tracemalloc.start()
    result = fit(model, var_names=["sd"], draws=4000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 16_000 * 8 / 4
    assert flat(result, "sd").mean() == pytest.approx(0.7, abs=0.015)


def test_two_very_large_crossed_factors_are_refused():
    rng = np.random.default_rng(0)
    groups = {
        "buyer": rng.integers(14_000, size=90_000),
        "seller": rng.integers(11_000, size=90_000),
    }
    with pytest.raises(pml.LaplaceError, match=r"seller.*limit is 10,000"):
        fit(pml.logistic_model(*logistic_data(90_000, 1), groups=groups))
