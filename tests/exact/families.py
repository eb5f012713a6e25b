"""Each family maps a random generator to a model and the exact posteriors of some of its scalars.

Rows, noise, units, origins and the priors' widths all vary. A scalar is named by a variable, and
by "log " before it if it is judged on that scale.
"""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

from tests.exact.grids import Exact, quadrature

# A curve of t in (0, 1) with one shape parameter, that parameter's range, and its prior's sd.
CURVES = {
    "saturation": (lambda t, s, xp: t / (t + xp.exp(s)), (-3, 0.5), 1.0),
    "decay": (lambda t, s, xp: xp.exp(-t * xp.exp(s)), (-0.5, 2.5), 1.0),
    "power": (lambda t, s, xp: (0.99 * t + 0.01) ** xp.exp(s), (-1.2, 1.2), 0.5),
    "cycle": (lambda t, s, xp: xp.sin(t * s), (8, 30), 3.0),
    "step": (lambda t, s, xp: 1 / (1 + xp.exp(-30 * (t - s))), (0.2, 0.8), 0.15),
    "peak": (lambda t, s, xp: xp.exp(-0.5 * ((t - s) / 0.04) ** 2), (0.1, 0.9), 0.15),
    "jump": (lambda t, s, xp: 1.0 * (s < t), (0.2, 0.8), 0.15),
    "gompertz": (lambda t, s, xp: xp.exp(-xp.exp(-8 * (t - s))), (0.1, 0.9), 0.15),
    "chirp": (lambda t, s, xp: xp.cos(t * t * s), (5, 25), 3.0),
}


def _setting(rng, name):
    """Return a curve's points, true shape and height, and its shape's prior, units and origin."""
    curve, (low, high), spread = CURVES[name]
    t = rng.uniform(size=int(rng.choice([12, 30, 96])))
    shape, sd = rng.uniform(low, high), spread * rng.choice([1, 2, 4])
    unit = 10.0 ** rng.choice([-3, 0, 0, 3])
    origin = unit * rng.choice([0, 0, 600])
    return curve, t, shape, ((low + high) / 2, sd), unit, origin


def _shape_variable(prior, unit, origin):
    return (pm.Normal("shape", origin + unit * prior[0], unit * prior[1]) - origin) / unit


def _log_sd_prior(log_sd, scale):
    return log_sd - 0.5 * (np.exp(log_sd) / scale) ** 2


def curve(name, grouped, rng, covariates=0):
    """Height × curve + normal noise; the height, effects and covariates are integrated exactly."""
    f, t, shape, prior, unit, origin = _setting(rng, name)
    size, noise, wide = (
        10.0 ** rng.choice([-2, 0, 3]),
        rng.choice([0.1, 0.4, 1.0]),
        rng.choice([1, 10]),
    )
    group, X = np.arange(len(t)) % (len(t) // 3), rng.normal(size=(len(t), covariates))
    y = f(t, shape, np) + noise * rng.normal(size=len(t)) + X @ rng.normal(size=covariates) / 3
    y += grouped * rng.choice([0.1, 0.5]) * rng.normal(size=len(t))[group]
    with pm.Model() as model:
        mean = pm.Normal("height", 0, size * wide) * f(t, _shape_variable(prior, unit, origin), pt)
        if covariates:
            mean += X @ pm.Normal("beta", 0, size, shape=covariates)
        if grouped:
            mean += pm.Normal("u", 0, pm.HalfNormal("sd", size), shape=len(t) // 3)[group]
        pm.Normal("y", mean, size * noise, observed=size * y)

    # In this basis the covariance of all but the curve is diagonal, whatever the effects' sd.
    root = np.linalg.cholesky(noise**2 * np.eye(len(t)) + X @ X.T)
    Z = np.linalg.solve(root, np.equal.outer(group, np.unique(group)))
    loads, basis = np.linalg.eigh(Z @ Z.T * grouped)
    basis = np.linalg.solve(root.T, basis)

    def given(s, log_sd):
        x, w = f(t, s, np) @ basis, 1 / (1 + np.exp(2 * log_sd.T) * loads.clip(0))
        precision, shift = (x * x) @ w.T + wide**-2.0, (x * (y @ basis)) @ w.T
        logs = shift**2 / precision - np.log(precision) + np.log(w).sum(1) - w @ (y @ basis) ** 2
        logs = logs / 2 + stats.norm.logpdf(s, *prior) + _log_sd_prior(log_sd, 1)
        return logs, shift / precision, precision**-0.5

    ranges = [prior[0] + prior[1] * np.array([-7, 7]), (-12, 2)]
    (s, log_sd), weights = quadrature(
        lambda *a: given(*a)[0], ranges, (6000, 1 + 39 * grouped), (3000, 1 + 99 * grouped)
    )
    _, height, sd = given(s, log_sd)
    exact = {
        "shape": Exact(weights, origin + unit * s),
        "height": Exact(weights, size * height, size * sd),
    }
    return model, exact | ({"sd": Exact(weights, size * np.exp(log_sd))} if grouped else {})


def counts(name, rng):
    """Poisson counts over a background, with a positive height."""
    f, t, shape, prior, unit, origin = _setting(rng, name)
    height, wide = rng.choice([3, 30]), rng.choice([1, 2])
    y = rng.poisson(2 + height * f(t, shape, np) ** 2)
    with pm.Model() as model:
        bump = f(t, _shape_variable(prior, unit, origin), pt) ** 2
        pm.Poisson("y", 2 + pm.LogNormal("height", 2, wide) * bump, observed=y)

    def log_density(s, a):
        rates = (2 + np.exp(a) * f(point, s, np) ** 2 for point in t)
        logs = sum(count * np.log(rate) - rate for count, rate in zip(y, rates, strict=True))
        return logs + stats.norm.logpdf(s, *prior) + stats.norm.logpdf(a, 2, wide)

    ranges = [prior[0] + prior[1] * np.array([-6, 6]), 2 + wide * np.array([-6, 6])]
    (s, a), weights = quadrature(log_density, ranges, (1500, 80), (400, 200))
    return model, {"shape": Exact(weights, origin + unit * s), "log height": Exact(weights, a)}


def _two(log_density, ranges):
    return quadrature(log_density, ranges, (300, 300), (250, 250))


def mixture(rng):
    """Two normal components of known sd and weights, with no order to tell them apart."""
    unit, gap, share = (
        10.0 ** rng.choice([-2, 0, 2]),
        rng.choice([0.5, 2, 6]),
        rng.choice([0.2, 0.4, 0.5]),
    )
    rows, wide, origin = rng.choice([10, 60]), rng.choice([3, 30]), rng.choice([0, 500])
    y = rng.normal(size=rows) + gap * (rng.random(rows) < share)
    with pm.Model() as model:
        means = [pm.Normal(name, unit * origin, unit * wide) for name in "ab"]
        pm.NormalMixture(
            "y", [1 - share, share], pt.stack(means), unit, observed=unit * (origin + y)
        )

    def log_density(a, b):
        parts = (
            np.logaddexp(np.log1p(-share) - (v - a) ** 2 / 2, np.log(share) - (v - b) ** 2 / 2)
            for v in y
        )
        return sum(parts) - (a**2 + b**2) / wide**2 / 2

    axes, weights = _two(log_density, [(-6 * wide, 6 * wide)] * 2)
    return model, {
        name: Exact(weights, unit * (origin + x)) for name, x in zip("ab", axes, strict=True)
    }


def truncation(rng, censored=False):
    """A normal seen only above a bound, whose mean and sd trade off along a curved ridge."""
    unit, mean, rows, wide = (
        10.0 ** rng.choice([-2, 0, 2]),
        rng.uniform(-1, 2),
        rng.choice([15, 200]),
        rng.choice([2, 10]),
    )
    y = (
        np.maximum(mean + rng.normal(size=rows), 0)
        if censored
        else stats.truncnorm(-mean, np.inf, mean).rvs(rows, rng)
    )
    with pm.Model() as model:
        mu, sd = pm.Normal("mu", 0, unit * wide), pm.HalfNormal("sd", unit * wide)
        if censored:
            pm.Censored("y", pm.Normal.dist(mu, sd), lower=0, upper=None, observed=unit * y)
        else:
            pm.TruncatedNormal("y", mu, sd, lower=0, observed=unit * y)
    seen = y[y > 0]

    def log_density(m, s):
        logs = -len(seen) * s - (seen @ seen - 2 * m * seen.sum() + len(seen) * m**2) / 2 / np.exp(
            2 * s
        )
        z = m / np.exp(s)
        logs += (
            (rows - len(seen)) * special.log_ndtr(-z) if censored else -rows * special.log_ndtr(z)
        )
        return logs - (m / wide) ** 2 / 2 + _log_sd_prior(s, wide)

    (m, s), weights = quadrature(
        log_density, [(-6 * wide, 6 * wide), (-6, 4)], (600, 600), (600, 600)
    )
    return model, {"mu": Exact(weights, unit * m), "sd": Exact(weights, unit * np.exp(s))}


def ridge(rng):
    """Ridge regression on columns in their own units, with an unknown scale and noise."""
    rows, columns = rng.choice([20, 100]), rng.choice([3, 10, 30])
    units = 10.0 ** rng.choice([-2, 0, 0, 0, 2], columns)
    X = (rng.normal(size=(rows, columns)) + rng.choice([0, 5])) * units
    y = X @ (rng.normal(size=columns) / units * (rng.random(columns) < 0.3)) + rng.normal(size=rows)
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, pm.HalfCauchy("scale", 1), shape=int(columns))
        pm.Normal("y", X @ beta, pm.HalfNormal("noise", 3), observed=y)
        pm.Deterministic("total", beta.sum())
    left, lengths, right = np.linalg.svd(X)
    d, z = np.pad(lengths, (0, rows - len(lengths))), left.T @ y

    def log_density(a, b):
        variances = (np.exp(2 * a) * length**2 + np.exp(2 * b) for length in d)
        logs = -sum(np.log(v) + value**2 / v for v, value in zip(variances, z, strict=True)) / 2
        return logs + a - np.logaddexp(0, 2 * a) + _log_sd_prior(b, 3)

    (a, b), weights = _two(log_density, [(-20, 14), (-14, 3)])
    d, z = (np.pad(v[: len(lengths)], (0, columns - len(lengths))) for v in (d, z))
    variance = 1 / (np.exp(-2 * a)[..., None] + d**2 * np.exp(-2 * b)[..., None])
    total = (
        variance * d * z @ right.sum(axis=1) * np.exp(-2 * b),
        np.sqrt(variance @ right.sum(axis=1) ** 2),
    )
    return model, {
        "log scale": Exact(weights, a),
        "noise": Exact(weights, np.exp(b)),
        "total": Exact(weights, *total),
    }


def clusters(family, rng):
    """Few small groups of counts or successes, whose effects are integrated by quadrature."""
    groups, trials, wide = rng.choice([4, 12, 60]), rng.choice([3, 20]), rng.choice([1, 4])
    eta = rng.normal(rng.choice([-1.5, 0]), rng.choice([0.1, 1.2]), groups)
    is_poisson, is_centred = family == "poisson", rng.random() < 0.5
    y = (
        rng.poisson(trials * np.exp(eta))
        if is_poisson
        else rng.binomial(trials, special.expit(eta))
    )
    with pm.Model() as model:
        mean, sd = pm.Normal("mean", 0, wide), pm.HalfNormal("sd", wide)
        u = (
            pm.Normal("u", mean, sd, shape=int(groups))
            if is_centred
            else mean + sd * pm.Normal("u", shape=int(groups))
        )
        if is_poisson:
            pm.Poisson("y", trials * pt.exp(u), observed=y)
        else:
            pm.Binomial("y", trials, logit_p=u, observed=y)
    values, times = np.unique(y, return_counts=True)
    edges = np.sinh(np.linspace(-5, 5, 401)[:, None] + 0.0) + np.median(eta)
    x = (edges[1:] + edges[:-1]) / 2
    likelihood = (
        stats.poisson.pmf(values, trials * np.exp(x.clip(max=30)))
        if is_poisson
        else stats.binom.pmf(values, trials, special.expit(x))
    )

    def log_density(m, s):
        cells = np.diff(special.ndtr((edges[:, 0] - m[..., None]) / s[..., None]))
        return np.log(cells @ likelihood) @ times - (m**2 + s**2) / wide**2 / 2

    (m, s), weights = quadrature(
        log_density, [(-5 * wide, 5 * wide), (0, 5 * wide)], (50, 50), (80, 80)
    )
    return model, {"mean": Exact(weights, m), "sd": Exact(weights, s)}


def overdispersion(rng):
    """Negative binomial counts, whose dispersion the data may bound on one side only."""
    rows, mean, wide = rng.choice([8, 80]), rng.choice([0.7, 20]), rng.choice([1, 3])
    alpha = rng.choice([0.5, 50])
    y = rng.poisson(mean * rng.gamma(alpha, 1 / alpha, rows))
    with pm.Model() as model:
        pm.NegativeBinomial(
            "y", pm.LogNormal("mean", 1, wide), pm.LogNormal("alpha", 1, wide), observed=y
        )
    values, times = np.unique(y, return_counts=True)

    def log_density(m, a):
        logs = sum(
            n * stats.nbinom.logpmf(v, np.exp(a), special.expit(a - m))
            for v, n in zip(values, times, strict=True)
        )
        return logs - ((m - 1) ** 2 + (a - 1) ** 2) / wide**2 / 2

    (m, a), weights = quadrature(
        log_density, [1 + wide * np.array([-6, 6])] * 2, (150, 80), (150, 150)
    )
    return model, {"log mean": Exact(weights, m), "log alpha": Exact(weights, a)}


def outliers(rng):
    """The centre and scale of a few Cauchy observations, which may have several modes."""
    unit, wide = 10.0 ** rng.choice([-2, 0, 2]), rng.choice([10, 100])
    y = rng.standard_cauchy(rng.choice([4, 8, 30])) / 3
    y[::2] += rng.choice([0, 8])
    with pm.Model() as model:
        scale = pm.LogNormal("scale", np.log(unit) - 1, 0.5)
        pm.Cauchy("y", pm.Normal("centre", 0, unit * wide), scale, observed=unit * y)

    def log_density(m, s):
        logs = sum(s - np.log(np.exp(2 * s) + (v - m) ** 2) for v in y)
        return logs - (m / wide) ** 2 / 2 - 2 * (s + 1) ** 2

    (m, s), weights = quadrature(
        log_density, [(-6 * wide, 6 * wide), (-5, 4)], (8000, 40), (1200, 100)
    )
    return model, {
        "centre": Exact(weights, unit * m),
        "log scale": Exact(weights, s + np.log(unit)),
    }


def trials(rng):
    """Binomial counts whose number of trials and chance trade off along a long ridge."""
    rows, wide = rng.choice([5, 50]), rng.choice([1, 2])
    y = rng.poisson(rng.choice([2, 40]), rows)
    with pm.Model() as model:
        pm.Poisson("y", pm.LogNormal("size", 3, wide) * pm.Beta("chance", 1, 1), observed=y)

    def log_density(a, b):
        rate = a + special.log_expit(b)
        prior = special.log_expit(b) + special.log_expit(-b) - ((a - 3) / wide) ** 2 / 2
        return y.sum() * rate - rows * np.exp(rate) + prior

    (a, b), weights = quadrature(
        log_density, [3 + wide * np.array([-6, 6]), (-15, 15)], (900, 900), (1200, 1200)
    )
    return model, {"log size": Exact(weights, a), "chance": Exact(weights, special.expit(b))}


_SHAPES = ("saturation", "decay", "power", "cycle", "step", "peak")
FAMILIES = {
    **{name: partial(curve, name, False) for name in (*_SHAPES, "jump")},
    **{f"{name} with groups": partial(curve, name, True) for name in _SHAPES},
    **{
        f"{name} with covariates": partial(curve, name, False, covariates=9)
        for name in ("saturation", "peak")
    },
    **{f"{name} counts": partial(counts, name) for name in ("decay", "peak")},
    "mixture": mixture,
    "truncation": truncation,
    "ridge regression": ridge,
    "binomial clusters": partial(clusters, "binomial"),
    "overdispersion": overdispersion,
}
#: These were first run after the inference had been written, as a check on tuning to the others.
HELD_OUT = {
    "gompertz": partial(curve, "gompertz", False),
    "chirp with groups": partial(curve, "chirp", True),
    "decay with groups and covariates": partial(curve, "decay", True, covariates=4),
    "cycle counts": partial(counts, "cycle"),
    "censoring": partial(truncation, censored=True),
    "poisson clusters": partial(clusters, "poisson"),
    "outliers": outliers,
    "unknown trials": trials,
}


def worst_errors(idata, exact):
    """Return the worst errors of a mean, an sd and a tail, each over its limit."""
    scores = []
    for name, truth in exact.items():
        draws = idata["posterior"][name.removeprefix("log ")].to_numpy()
        scores.append(truth.score(np.log(draws) if name.startswith("log ") else draws))
    return np.max(scores, axis=0)
