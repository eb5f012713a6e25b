"""A small Bambi model of every family and kind of term, and Bambi's NUTS answers for them.

`python tests/bambi_cases.py [CASE ...]` runs NUTS again and rewrites `bambi_cases.json`.
"""

import json
import sys
from pathlib import Path

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from packaging.version import Version
from scipy import special

import pymc_laplace as pml

STORED = Path(__file__).with_suffix(".json")


def simulate(rows=120):
    """Return predictors far from zero, which expose a centred intercept, and many responses."""
    # The legacy generator, whose stream NumPy never changes: the stored answers depend on it.
    rng = np.random.RandomState(0)
    x, group = rng.normal(5, 1, rows), np.arange(rows) % 10
    frame = pd.DataFrame(
        {
            "x": x,
            "f": rng.choice(list("abc"), rows),
            "g": [f"g{i}" for i in group],
            "h": [f"h{i}" for i in rng.randint(6, size=rows)],
            "t": rng.uniform(0, 6, rows),
            "n": rng.randint(5, 15, rows),
        }
    )
    eta = 0.6 * (x - 5) + 0.4 * (frame["f"] == "b").to_numpy()
    effect, slope = rng.normal(0, 0.8, 10)[group], rng.normal(0, 0.3, 10)[group]
    p, mean, present = special.expit(eta), np.exp(1 + eta / 2), rng.rand(rows) < 0.7
    shares = special.softmax(np.outer(eta, [0, 1, -1]), axis=1)
    real, positive = eta + rng.normal(size=rows), rng.gamma(4, mean / 4)
    count, spread = rng.poisson(mean), rng.negative_binomial(3, 3 / (3 + 2 * mean))
    successes = rng.binomial(frame["n"], p)
    frame[["c0", "c1", "c2"]] = [rng.multinomial(12, rng.dirichlet(10 * s)) for s in shares]
    return frame.assign(
        real=real,
        heavy=eta + rng.standard_t(3, rows),
        skewed=eta + rng.normal(0, 0.5, rows) + rng.exponential(1, rows),
        positive=positive,
        share=rng.beta(8 * p, 8 * (1 - p)),
        angle=rng.vonmises(eta / 2, 4),
        binary=rng.binomial(1, p),
        successes=successes,
        lumpy=rng.binomial(frame["n"], rng.beta(5 * p, 5 * (1 - p))),
        count=count,
        spread=spread,
        label=[rng.choice(list("uvw"), p=s) for s in shares],
        grade=pd.cut(eta + rng.logistic(size=rows), [-99, -1, 0.3, 1.5, 99], labels=list("ABCD")),
        some_positive=positive * present,
        some_count=count * present,
        some_spread=spread * present,
        some_successes=successes * present,
        grouped=real + effect + slope * (x - 5),
        grouped_binary=rng.binomial(1, special.expit(eta + effect)),
        grouped_count=rng.poisson(mean * np.exp(effect / 2)),
        wave=np.sin(frame["t"]) + rng.normal(0, 0.3, rows),
        fan=eta + rng.normal(0, np.exp(0.4 * (x - 5))),
        capped=np.minimum(real, 1),
        status=np.where(real > 1, "right", "none"),
        w=rng.randint(1, 4, rows),
    )


def model(formula, family="gaussian", alias=None, **options):
    def build():
        parts = [formula] if isinstance(formula, str) else formula
        built = bmb.Model(bmb.Formula(*parts), simulate(), family=family, **options)
        if alias:
            built.set_alias(alias)
        return built

    return build


FAMILIES = {
    family: model(f"{response} ~ x + f", family, **({"link": link[0]} if link else {}))
    for family, response, *link in [
        ("asymmetriclaplace", "skewed"),
        ("bernoulli", "binary"),
        ("beta", "share"),
        ("beta_binomial", "p(lumpy, n)"),
        ("binomial", "p(successes, n)"),
        ("categorical", "label"),
        ("cumulative", "grade"),
        ("dirichlet_multinomial", "counts(c0, c1, c2)"),
        ("exgaussian", "skewed"),
        ("exponential", "positive"),
        ("gamma", "positive", "log"),
        ("gaussian", "real"),
        ("hurdle_gamma", "some_positive"),
        ("hurdle_lognormal", "some_positive"),
        ("hurdle_negativebinomial", "some_spread"),
        ("hurdle_poisson", "some_count"),
        ("laplace", "heavy"),
        ("lognormal", "positive"),
        ("multinomial", "counts(c0, c1, c2)"),
        ("negativebinomial", "spread"),
        ("poisson", "count"),
        ("sratio", "grade"),
        ("t", "heavy"),
        ("wald", "positive", "log"),
        ("weibull", "positive"),
        ("zero_inflated_binomial", "p(some_successes, n)"),
        ("zero_inflated_negativebinomial", "some_spread"),
        ("zero_inflated_poisson", "some_count"),
    ]
}
# Under the default priors, a whole turn added to a coefficient gives another mode of like mass,
# and NUTS stays in the one where it starts.
FAMILIES["vonmises"] = model(
    "angle ~ x + f",
    "vonmises",
    priors=dict.fromkeys(["Intercept", "common"], bmb.Prior("Normal", mu=0, sigma=0.7)),
)
TERMS = {
    "probit": model("binary ~ x", "bernoulli", link="probit"),
    "cloglog": model("binary ~ x", "bernoulli", link="cloglog"),
    "inverse_link": model("positive ~ x", "gamma"),
    "offset": model("count ~ x + offset(np.log(n))", "poisson"),
    "spline": model("wave ~ bs(t, df=5)"),
    "censored": model("censored(capped, status) ~ x"),
    "truncated": model("truncated(positive, lb=0, ub=50) ~ x"),
    "weighted": model("weighted(real, w) ~ x"),
    "varying_intercepts": model("grouped_binary ~ x + (1 | g)", "bernoulli"),
    "varying_slopes": model("grouped ~ x + (center(x) | g)"),
    "crossed": model("grouped_count ~ x + (1 | g) + (1 | h)", "poisson"),
    "centred_groups": model("grouped ~ x + (1 | g)", noncentered=False),
    "ordinal_groups": model("grade ~ x + (1 | g)", "cumulative"),
    "categorical_groups": model("label ~ x + (1 | h)", "categorical"),
    "hsgp": model("wave ~ hsgp(t, m=10, c=2)", alias={"hsgp(t, m=10, c=2)": "curve"}),
    "distributional": model(["fan ~ x", "sigma ~ x"], alias={"mu": {"mu": "mean", "x": "slope"}}),
    "distributional_zeros": model(["some_count ~ x", "psi ~ x"], "zero_inflated_poisson"),
    "distributional_groups": model(["grouped ~ x + (1 | g)", "sigma ~ (1 | h)"]),
}
CASES = FAMILIES | TERMS
# nutpie splits the names of dims at their commas.
WITHOUT_NUTPIE = {"dirichlet_multinomial", "multinomial", "spline", "truncated"}


def hsgp_works():
    """Bambi 0.21 passes an argument to HSGP that PyMC 6.5 has dropped."""
    return Version(bmb.__version__) >= Version("0.22") or Version(pm.__version__) < Version("6.5")


def summarise(idata):
    """Return each variable's dims, means and sds; of per-row variables, the first few rows."""
    posterior = idata["posterior"].to_dataset().isel(__obs__=slice(5), missing_dims="ignore")
    return {
        name: {
            "dims": list(draws.dims),
            "mean": draws.mean(("chain", "draw")).to_numpy().ravel().round(6).tolist(),
            "sd": draws.std(("chain", "draw")).to_numpy().ravel().round(6).tolist(),
        }
        for name, draws in posterior.items()
    }


def run_nuts(name):
    import arviz as az

    idata = CASES[name]().fit(
        draws=4000,
        chains=4,
        cores=1,
        inference_method="pymc" if name in WITHOUT_NUTPIE else "nutpie",
        nuts={"target_accept": 0.95},
        random_seed=0,
        progressbar=False,
    )
    sizes = az.ess(idata, method="mean")
    return {
        "ess": round(min(float(size.min()) for size in sizes.data_vars.values())),
        "divergences": int(idata["sample_stats"]["diverging"].sum()),
        "variables": summarise(idata),
    }


def stored():
    return json.loads(STORED.read_text()) if STORED.exists() else {}


def check_against_nuts(name):
    """Assert the same variables and dims, means within 0.1 sd, and sds within 10%."""
    if name == "hsgp" and not hsgp_works():
        pytest.skip("Bambi cannot build an HSGP term on this PyMC")
    # As many draws as NUTS had: with the default number, a heavy tail's sd varies by about 5%.
    found = summarise(pml.laplace_fit(CASES[name](), draws=4000, random_seed=1, quiet=True))
    expected = stored()[name]["variables"]
    # Bambi overlooks a per-row parameter that has an alias, and keeps it unasked.
    expected.pop("mean", None)
    assert found.keys() == expected.keys()
    for variable, nuts in expected.items():
        ours = found[variable]
        assert ours["dims"] == nuts["dims"]
        errors = np.subtract(ours["mean"], nuts["mean"]) / nuts["sd"]
        np.testing.assert_allclose(errors, 0, atol=0.1, err_msg=variable)
        np.testing.assert_allclose(ours["sd"], nuts["sd"], rtol=0.1, err_msg=variable)


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        answers = {case: run_nuts(case)}
        answers = stored() | answers
        lines = [f"{json.dumps(k)}: {json.dumps(answers[k])}" for k in CASES if k in answers]
        STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
