"""Each kind of term and prior: the default fit against nutpie on the same model."""

import numpy as np
import pymc as pm
import pytest
from oracles import assert_close_to_posterior, fit, flat, table

import pymc_laplace as pml

BIRTHS, HERDS = table("MASS", "birthwt"), table("lme4", "cbpp")
WOMEN = table("mlmRev", "Contraception").query("district <= 20")
MODELS = {
    "ordinal": lambda: pml.ordinal_model("ftv ~ scale(age) + smoke + (1 | race)", BIRTHS),
    "slopes": lambda: pml.logistic_model("use ~ urban + (1 + urban | district)", WOMEN),
    "uncorrelated": lambda: pml.probit_model(
        "cbind(incidence, size - incidence) ~ period + (period || herd)", HERDS
    ),
    "smooth": lambda: pml.logistic_model(
        "use ~ s(age) + urban", WOMEN, prior={"urban": pm.HalfNormal.dist(1)}
    ),
    "horseshoe": lambda: pml.logistic_model(
        "low ~ age + lwt + smoke + ht + ui + ftv", BIRTHS, prior="horseshoe"
    ),
}


def nuts(model, draws):
    options = {"target_accept": 0.95, "compute_convergence_checks": False, "quiet": True}
    return pm.sample(draws, chains=4, cores=1, model=model, random_seed=0, **options)


def assert_agree(ours, theirs):
    reported = ("beta", "cutpoints", "_sd", "_corr", "_effect", "_weight")
    for name in (name for name in ours["posterior"].data_vars if name.endswith(reported)):
        draws = flat(theirs, name)
        assert_close_to_posterior(flat(ours, name), draws.mean(axis=0), draws.std(axis=0))


@pytest.mark.parametrize("name", MODELS)
def test_the_fit_agrees_with_nuts(name):
    model = MODELS[name]()
    assert_agree(fit(model, draws=2500), nuts(model, 4000))


def test_nuts_on_the_latent_ordinal_form_agrees_with_the_plain_fit():
    rows = BIRTHS[::3].assign(visits=np.minimum(BIRTHS["ftv"], 2))
    plain, latent = (
        pml.ordinal_model("visits ~ scale(age)", rows, link="probit", latent=flag)
        for flag in (False, True)
    )
    assert_agree(fit(plain), nuts(latent, 2000))
