"""Hand-written models with loops, costly likelihoods, latent fields and products of unknowns.

Each simulates its own data from a fixed seed.
"""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import interpolate, signal, special

from tests.benchmarks import simulate
from tests.benchmarks.cases import builds


@builds
def count_feedback():
    """Weekly cases whose mean follows its own past and the last count: INGARCH(1, 1)."""
    rng, rate, cases = np.random.default_rng(101), 8.0, []
    for _ in range(500):
        cases.append(rng.poisson(rate))
        rate = 1.6 + 0.35 * cases[-1] + 0.45 * rate
    level = pm.LogNormal("level", 2, 1)
    persistence, news = pm.Beta("persistence", 2, 2), pm.Beta("news", 2, 2)

    def step(count, rate, level, persistence, news):
        return level * (1 - persistence) + persistence * (news * count + (1 - news) * rate)

    rates = pytensor.scan(
        step,
        sequences=pt.as_tensor(np.array(cases[:-1], float)),
        outputs_info=level,
        non_sequences=[level, persistence, news],
        return_updates=False,
    )
    pm.Poisson("cases", rates, observed=cases[1:])


@builds
def animal_movement():
    """A hidden Markov model of resting and travelling, summed out by the forward algorithm."""
    rng = np.random.default_rng(102)
    travelling = np.cumsum(rng.random(150) < 0.12) % 2
    log_steps = rng.normal(np.array([-1.0, 1.2])[travelling], np.array([0.7, 0.5])[travelling])
    stay = pm.Beta("stay", 5, 1.5, shape=2)
    centres = pm.Normal("centres", [-1, 1], 1, transform=pm.distributions.transforms.ordered)
    widths = pm.LogNormal("widths", -0.5, 0.5, shape=2)
    moves = pt.log(pt.stack([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]))
    emissions = pm.logp(pm.Normal.dist(centres, widths), log_steps[:, None])
    forward = pytensor.scan(
        lambda seen, before, moves: seen + pt.logsumexp(before[:, None] + moves, axis=0),
        sequences=emissions[1:],
        outputs_info=emissions[0] + np.log(0.5),
        non_sequences=moves,
        return_updates=False,
    )
    pm.Potential("track", pt.logsumexp(forward[-1]))


@builds
def capped_claims():
    """Gamma claims that are recorded only up to the policy's limit."""
    rng = np.random.default_rng(103)
    X = rng.normal(size=(400, 3))
    claims = np.minimum(rng.gamma(2.5, np.exp(1 + X @ [0.4, -0.25, 0.1]) / 2.5), 5)
    mean = pm.math.exp(pm.Normal("intercept", 0, 2) + X @ pm.Normal("slopes", shape=3))
    shape = pm.Gamma("shape", 2, 0.5)
    pm.Censored("claims", pm.Gamma.dist(shape, shape / mean), None, 5, observed=claims)


@builds
def missing_biomarker():
    """A logistic regression on a biomarker that was not measured for one patient in eight."""
    rng = np.random.default_rng(104)
    X = rng.normal(size=(800, 3))
    marker = 0.5 + X @ [0.6, -0.3, 0] + 0.8 * rng.normal(size=len(X))
    relapsed = rng.random(len(X)) < special.expit(-1 + 0.9 * marker + X @ [0.2, 0, -0.5])
    marker[rng.random(len(X)) < 1 / 8] = np.nan
    expected = pm.Normal("usual", 0, 2) + X @ pm.Normal("links", shape=3)
    filled = pm.Normal("marker", expected, pm.HalfNormal("scatter", 2), observed=marker)
    eta = pm.Normal("intercept", 0, 2) + X @ pm.Normal("slopes", shape=3)
    pm.Bernoulli("relapsed", logit_p=eta + pm.Normal("effect") * filled, observed=relapsed)


@builds
def dose_response():
    """Hill curves of four compounds with a common floor and ceiling, and Student-t noise."""
    rng = np.random.default_rng(105)
    compound, dose = np.repeat(np.arange(4), 120), np.tile(np.geomspace(0.1, 300, 12), 40)
    half, steep = np.array([[2, 6, 15, 40], [0.8, 1.5, 1.1, 2]])[:, compound]
    response = 8 + 85 / (1 + (half / dose) ** steep) + 5 * rng.standard_t(5, len(dose))
    half = pm.LogNormal("ec50", 2, 2, shape=4)[compound]
    steep = pm.LogNormal("hill", 0, 0.5, shape=4)[compound]
    share = dose**steep / (half**steep + dose**steep)
    mean = pm.Normal("floor", 0, 20) + pm.HalfNormal("span", 100) * share
    tails, noise = pm.Gamma("tails", 2, 0.1), pm.HalfNormal("noise", 10)
    pm.StudentT("response", tails, mu=mean, sigma=noise, observed=response)


def bym2_counts(area_map, structured):
    """Declare the rest of a BYM2 (Riebler et al., 2016), given its ICAR part."""
    share, sd = pm.Beta("share", 1, 1), pm.HalfNormal("sd", 1)
    local = pm.Normal("local", shape=len(area_map.cases))
    field = pm.math.sqrt(1 - share) * local + pm.math.sqrt(share / area_map.scale) * structured
    eta = pm.Normal("intercept") + pm.Normal("slope") * area_map.poverty + sd * field
    pm.Poisson("cases", area_map.expected * pm.math.exp(eta), observed=area_map.cases)


@builds
def disease_map():
    area_map = simulate.area_map(16, 25)
    W = np.zeros((len(area_map.cases),) * 2, int)
    W[area_map.first, area_map.second] = W[area_map.second, area_map.first] = 1
    bym2_counts(area_map, pm.ICAR("structured", W=W))


@builds
def daily_arrivals():
    """Poisson counts with a latent AR(1) and weekday effects."""
    rng, day = np.random.default_rng(107), np.arange(420) % 7
    state = signal.lfilter([0.15], [1, -0.9], rng.normal(size=len(day)))
    arrivals = rng.poisson(np.exp(3 + state - 0.3 * (day > 4)))
    rho, sd = pm.Uniform("rho", -1, 1), pm.HalfNormal("sd", 0.5)
    start = pm.Normal.dist(0, 0.5)
    state = pm.AR("state", rho[None], sigma=sd, init_dist=start, shape=len(day))
    eta = pm.Normal("level", 2, 2) + pm.ZeroSumNormal("weekday", 0.5, shape=7)[day] + state
    pm.Poisson("arrivals", pm.math.exp(eta), observed=arrivals)


@builds
def poll_tracker():
    """A weekly random walk of opinion, seen through five pollsters with house effects."""
    rng = np.random.default_rng(108)
    week, house = rng.integers(150, size=500), rng.integers(5, size=500)
    eta = np.cumsum(rng.normal(0, 0.04, 150))[week] + rng.normal(0, 0.06, 5)[house]
    asked = rng.integers(600, 2000, len(week))
    drift, start = pm.HalfNormal("drift", 0.1), pm.Normal.dist(0, 0.5)
    opinion = pm.GaussianRandomWalk("opinion", sigma=drift, init_dist=start, shape=150)
    lean = pm.ZeroSumNormal("lean", 0.1, shape=5)
    agreed = rng.binomial(asked, special.expit(eta))
    pm.Binomial("agreed", asked, logit_p=opinion[week] + lean[house], observed=agreed)


@builds
def hsgp_counts():
    """Overdispersed counts along a transect, with a Hilbert-space GP."""
    rng = np.random.default_rng(109)
    x = np.sort(rng.uniform(-5, 5, 250))
    birds = rng.negative_binomial(6, 6 / (6 + np.exp(1.2 + np.sin(1.3 * x) + 0.1 * x)))
    height, reach = pm.HalfNormal("height", 1), pm.InverseGamma("reach", 6, 9)
    gp = pm.gp.HSGP(m=[30], c=1.6, cov_func=height**2 * pm.gp.cov.Matern52(1, ls=reach))
    mean = pm.math.exp(pm.Normal("level", 0, 2) + gp.prior("f", X=x[:, None]))
    pm.NegativeBinomial("birds", mean, pm.Gamma("dispersion", 2, 0.2), observed=birds)


@builds
def growth_chart():
    """Penalised B-splines for both the mean and the log sd."""
    rng = np.random.default_rng(110)
    age = rng.uniform(size=300)
    size = np.sqrt(age) + np.exp(-30 * (age - 0.7) ** 2) / 3
    size += (0.08 + 0.15 * age**2) * rng.normal(size=len(age))

    def spline(name, count, centre):
        knots = np.arange(-3, count + 1) / (count - 3)
        basis = interpolate.BSpline.design_matrix(age, knots, 3).toarray()
        steps = pm.HalfNormal(f"{name}_sd", 0.3) * pm.Normal(f"{name}_steps", shape=count - 1)
        return pm.Normal(f"{name}_start", centre, 1) + basis[:, 1:] @ pt.cumsum(steps)

    pm.Normal("size", spline("mean", 16, 0), pm.math.exp(spline("log_sd", 8, -2)), observed=size)


@builds
def prevalence_survey():
    """Binomial tests in 40 villages, with a latent GP over the map."""
    rng = np.random.default_rng(111)
    places = rng.uniform(0, 10, (40, 2))
    positive = rng.binomial(15, special.expit(np.sin(places[:, 0] / 2) - places[:, 1] / 6))
    height, reach = pm.HalfNormal("height", 1.5), pm.Gamma("reach", 4, 1)
    f = pm.gp.Latent(cov_func=height**2 * pm.gp.cov.Matern32(2, ls=reach)).prior("f", X=places)
    pm.Binomial("positive", 15, logit_p=pm.Normal("level", 0, 1.5) + f, observed=positive)


@builds
def exam_items():
    """Two-parameter item response for 200 pupils and 12 items, with pooled slopes."""
    rng = np.random.default_rng(112)
    eta = rng.lognormal(0.1, 0.3, 12) * (rng.normal(size=(200, 1)) - np.linspace(-1.5, 1.5, 12))
    ability, difficulty = pm.Normal("ability", shape=200), pm.Normal("difficulty", 0, 2, shape=12)
    slope = pm.math.exp(pm.HalfNormal("slope_sd", 0.5) * pm.Normal("slope_raw", shape=12))
    right = rng.random(eta.shape) < special.expit(eta)
    pm.Bernoulli("right", logit_p=slope * (ability[:, None] - difficulty), observed=right)


@builds
def skill_factors():
    """Eight tests that load on two factors, with each person's scores as unknowns."""
    rng, factor = np.random.default_rng(113), np.repeat([0, 1], 4)
    marks = rng.normal(size=(200, 2))[:, factor] * rng.uniform(0.6, 1.1, 8)
    marks += rng.normal(0.3, 0.65, marks.shape)
    scores, loadings = pm.Normal("scores", shape=(200, 2)), pm.HalfNormal("loadings", 1, shape=8)
    mean = pm.Normal("means", shape=8) + scores[:, factor] * loadings
    pm.Normal("marks", mean, pm.Exponential("noise", 1, shape=8), observed=marks)


@builds
def sparse_signals():
    """A regularised horseshoe (Piironen and Vehtari, 2017) on 40 columns, of which four matter."""
    rng = np.random.default_rng(114)
    X = rng.normal(size=(120, 40))
    y = X[:, :4] @ [1.2, -0.8, 0.6, 0.4] + rng.normal(size=len(X))
    noise, slab = pm.HalfNormal("noise", 2), pm.InverseGamma("slab", 2, 8)
    scale = pm.HalfStudentT("overall", 3, 0.02) * pm.HalfCauchy("local", 1, shape=40)
    beta = pm.Normal("raw", shape=40) * scale * pm.math.sqrt(slab / (slab + scale**2))
    pm.Normal("y", pm.Normal("intercept", 0, 2) + X @ beta, noise, observed=y)


@builds
def hospital_frailty():
    """Censored Weibull survival, with an effect for each of 40 hospitals."""
    rng = np.random.default_rng(115)
    X, hospital = rng.normal(size=(800, 3)), rng.integers(40, size=800)
    years = np.exp(1 + X @ [0.4, -0.3, 0] + rng.normal(0, 0.35, 40)[hospital])
    years, followed = years * rng.weibull(1.4, len(X)), rng.uniform(1, 7, len(X))
    frailty = pm.HalfNormal("sd", 1) * pm.Normal("raw", shape=40)
    eta = pm.Normal("intercept", 0, 2) + X @ pm.Normal("slopes", shape=3) + frailty[hospital]
    lifetime = pm.Weibull.dist(pm.LogNormal("shape", 0, 0.5), pm.math.exp(eta))
    pm.Censored("years", lifetime, None, followed, observed=np.minimum(years, followed))


@builds
def species_occupancy():
    """Occupancy times detection, for 15 species at 60 sites with five visits each."""
    rng = np.random.default_rng(116)
    forest = rng.normal(size=(60, 1))
    eta = rng.normal(0.2, 0.9, 15) + forest * rng.normal(0.6, 0.5, 15)
    present = rng.random(eta.shape) < special.expit(eta)
    seen = rng.binomial(5, present * special.expit(rng.normal(-0.5, 0.7, 15)))

    def by_species(name):
        spread = pm.HalfNormal(f"{name}_sd", 1) * pm.Normal(f"{name}_raw", shape=15)
        return pm.Normal(name, 0, 1.5) + spread

    occupied = pm.math.invlogit(by_species("occupancy") + by_species("forest") * forest)
    detected = pm.math.invlogit(by_species("detection"))
    pm.ZeroInflatedBinomial("seen", psi=occupied, n=5, p=detected, observed=seen)


@builds
def travel_choice():
    """A multinomial probit of three modes with independent errors, by Gauss-Hermite quadrature."""
    rng, rows = np.random.default_rng(117), np.arange(240)
    cost, person = rng.normal(size=(len(rows), 3)), rows // 8
    utility = [0, 0.4, -0.3] - rng.normal(0.9, 0.5, 30)[person, None] * cost
    chosen = (utility + rng.normal(size=cost.shape)).argmax(axis=1)
    thrift = pm.Normal("thrift") + pm.HalfNormal("sd", 1) * pm.Normal("raw", shape=30)
    utility = pm.ZeroSumNormal("appeal", shape=3) - thrift[person, None] * cost
    others = (chosen[:, None] + [1, 2]) % 3
    lead = utility[rows, chosen][:, None] - utility[rows[:, None], others]
    nodes, weights = np.polynomial.hermite_e.hermegauss(7)
    wins = pm.math.invprobit(lead[:, 0, None] + nodes) * pm.math.invprobit(lead[:, 1, None] + nodes)
    pm.Potential("choices", pm.math.log(wins @ (weights / weights.sum())).sum())


def by_name(*models):
    return {model.__name__: model for model in models}


LOOPS_AND_LIKELIHOODS = by_name(
    count_feedback, animal_movement, capped_claims, missing_biomarker, dose_response
)
FIELDS_AND_PRODUCTS = by_name(
    daily_arrivals,
    poll_tracker,
    disease_map,
    hsgp_counts,
    growth_chart,
    prevalence_survey,
    exam_items,
    skill_factors,
    sparse_signals,
    hospital_frailty,
    species_occupancy,
    travel_choice,
)
