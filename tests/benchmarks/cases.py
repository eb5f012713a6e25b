"""Hand-written PyMC models on public data."""

from functools import cache, partial, wraps

import numpy as np
import pymc as pm
from pymc.distributions.transforms import ordered

from tests.benchmarks import simulate
from tests.benchmarks.tables import labelled, level_codes, load, numbers


def as_matrix(frame, standardise=True):
    X = numbers(frame)
    return ((X - X.mean()) / X.std(ddof=0) if standardise else X).to_numpy()


def with_ones(X):
    return np.insert(X, 0, 1.0, axis=1)


@cache
def predictors(source, *columns, standardise=True):
    return with_ones(as_matrix(load(source)[list(columns)], standardise))


@cache
def classes(source, outcome, standardise=True):
    X, y = labelled(source, outcome)
    return with_ones(as_matrix(X, standardise)), y


def linear(X, sd):
    return pm.math.dot(X, pm.Normal("beta", sigma=sd, shape=X.shape[1]))


def varying(source, factor, scale):
    """Return each row's centred intercept for a grouping factor."""
    level = level_codes(load(source)[factor])
    spread = pm.HalfNormal(f"sd_{factor}", scale)
    return pm.Normal(f"by_{factor}", sigma=spread, shape=int(level.max()) + 1)[level]


def builds(define):
    """Turn a function that declares variables into one that returns their model."""

    @wraps(define)
    def build(*arguments, **options):
        with pm.Model() as model:
            define(*arguments, **options)
        return model

    return build


@builds
def binary(source, outcome, probit=False, standardise=True):
    X, y = classes(source, outcome, standardise)
    eta = linear(pm.Data("X", X), 2.5)
    chance = {"p": pm.math.invprobit(eta)} if probit else {"logit_p": eta}
    pm.Bernoulli(outcome, **chance, observed=y)


@builds
def spelt_out_logistic():
    X, y = simulate.dense(1000, 4)
    eta = pm.Normal("intercept", sigma=2.5) + linear(X, 2.5)
    pm.Bernoulli("y", pm.Deterministic("p", 1 / (1 + pm.math.exp(-eta))), observed=y)


@builds
def multiclass(source, outcome):
    X, y = classes(source, outcome)
    beta = pm.Normal("beta", sigma=2.5, shape=(X.shape[1], len(np.unique(y)) - 1))
    eta = pm.math.concatenate([np.zeros((len(X), 1)), pm.math.dot(X, beta)], axis=-1)
    pm.Categorical(outcome, pm.math.softmax(eta, axis=-1), observed=y)


@builds
def bioassay():
    """Racine et al. (1986), as in Bayesian Data Analysis."""
    log_dose, deaths = np.array([[-0.86, -0.3, -0.05, 0.73], [0, 1, 3, 5]])
    intercept, slope = pm.Flat("intercept"), pm.Flat("slope")
    pm.Binomial("deaths", 5, logit_p=intercept + slope * log_dose, observed=deaths.astype(int))


@builds
def robust_regression():
    source = "datasets::stackloss"
    X = predictors(source, "Air.Flow", "Water.Temp", "Acid.Conc.", standardise=False)
    tails, scale = pm.Gamma("tails", alpha=2, beta=0.1), pm.HalfNormal("scale", 10)
    pm.StudentT("loss", tails, mu=linear(X, 50), sigma=scale, observed=load(source)["stack.loss"])


@builds
def negative_binomial():
    rate = pm.math.exp(linear(predictors("MASS::quine", "Eth", "Sex", "Age", "Lrn"), 5))
    dispersion = pm.Exponential("dispersion", 1)
    pm.NegativeBinomial("days", rate, dispersion, observed=load("MASS::quine")["Days"])


@builds
def ordered_logit():
    source = "carData::WVS"
    X = predictors(source, "religion", "degree", "country", "age", "gender")[:, 1:]
    answers = load(source)["poverty"].map(["Too Little", "About Right", "Too Much"].index)
    cutpoints = pm.Normal("cutpoints", mu=[-1, 1], sigma=3, transform=ordered)
    pm.OrderedLogistic("poverty", linear(X, 1), cutpoints, compute_p=False, observed=answers)


@builds
def simplex():
    counts = np.array([7, 2, 1, 0])
    shares = pm.Dirichlet("shares", a=np.ones(len(counts)))
    pm.Multinomial("counts", counts.sum(), shares, observed=counts)


def cholesky_factor(size, sd):
    return pm.LKJCholeskyCov("factor", eta=2, n=size, sd_dist=sd)[0]


@builds
def covariance():
    sizes = predictors("datasets::trees", "Girth", "Height", "Volume")[:, 1:]
    factor = cholesky_factor(3, pm.Exponential.dist(1))
    pm.MvNormal("sizes", mu=pm.Normal("centre", shape=3), chol=factor, observed=sizes)


@builds
def mixture():
    pm.NormalMixture(
        "waiting",
        w=pm.Dirichlet("shares", a=np.full(2, 2.0)),
        mu=pm.Normal("centres", mu=[50, 80], sigma=20, transform=ordered),
        sigma=pm.LogNormal("widths", mu=2, sigma=0.5, shape=2),
        observed=load("datasets::faithful")["waiting"],
    )


@builds
def gaussian_process():
    times, acceleration = load("MASS::mcycle")[["times", "accel"]].to_numpy().T
    amplitude, reach = pm.HalfNormal("amplitude", 80), pm.InverseGamma("reach", alpha=4, beta=20)
    curve = pm.gp.Marginal(cov_func=amplitude**2 * pm.gp.cov.Matern52(input_dim=1, ls=reach))
    curve.marginal_likelihood("accel", times[:, None], acceleration, pm.HalfNormal("noise", 40))


@builds
def censored_survival():
    source = "survival::cancer"
    followed, alive = load(source)["time"].to_numpy() / 365, load(source)["status"] == 1
    weibull = pm.Weibull.dist(
        alpha=pm.LogNormal("alpha"), beta=pm.math.exp(linear(predictors(source, "age", "sex"), 2))
    )
    pm.Censored("years", weibull, None, np.where(alive, followed, np.inf), observed=followed)


@builds
def schools(centred):
    """Rubin (1981), as in Bayesian Data Analysis."""
    estimates, errors = [28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]
    mean, spread = pm.Normal("mean", sigma=5), pm.HalfCauchy("spread", beta=5)
    effects = (
        pm.Normal("effects", mean, spread, shape=len(errors))
        if centred
        else pm.Deterministic("effects", mean + spread * pm.Normal("raw", shape=len(errors)))
    )
    pm.Normal("estimates", mu=effects, sigma=errors, observed=estimates)


@builds
def herds():
    cattle = load("lme4::cbpp")
    X = with_ones(as_matrix(cattle[["period"]].astype("category"), standardise=False))
    eta = linear(X, 5) + varying("lme4::cbpp", "herd", 1)
    pm.Binomial("cases", cattle["size"].to_numpy(), logit_p=eta, observed=cattle["incidence"])


@builds
def mixed_logit(source, outcome, columns, factors):
    eta = linear(predictors(source, *columns), 2.5)
    for factor in factors:
        eta = eta + varying(source, factor, 2)
    pm.Bernoulli(outcome, logit_p=eta, observed=level_codes(load(source)[outcome]))


@builds
def correlated_slopes():
    sleep = load("lme4::sleepstudy")
    subject = level_codes(sleep["Subject"])
    lines = pm.MvNormal(
        "lines",
        mu=pm.Normal("average", mu=[250, 0], sigma=[100, 50]),
        chol=cholesky_factor(2, pm.HalfNormal.dist(50)),
        shape=(int(subject.max()) + 1, 2),
    )
    expected = lines[subject, 0] + lines[subject, 1] * sleep["Days"].to_numpy()
    pm.Normal("reaction", expected, pm.HalfNormal("noise", 50), observed=sleep["Reaction"])


CLASSIFICATION = {
    "nodal": partial(binary, "boot::nodal", "r"),
    "pima": partial(binary, "MASS::Pima.tr", "type"),
    "wells_raw": partial(binary, "carData::Wells", "switch", standardise=False),
    "mroz_probit": partial(binary, "carData::Mroz", "lfp", probit=True),
    "breast_cancer": partial(binary, "sklearn::breast_cancer", "target"),
    "caravan": partial(binary, "ISLR::Caravan", "Purchase"),
    "iris": partial(multiclass, "sklearn::iris", "target"),
    "wine": partial(multiclass, "sklearn::wine", "target"),
    "glass": partial(multiclass, "MASS::fgl", "type"),
    "election": partial(multiclass, "carData::BEPS", "vote"),
}
GENERAL = {
    "bioassay": bioassay,
    "robust_regression": robust_regression,
    "negative_binomial": negative_binomial,
    "ordered_logit": ordered_logit,
    "simplex": simplex,
    "covariance": covariance,
    "mixture": mixture,
    "gaussian_process": gaussian_process,
    "censored_survival": censored_survival,
}
HIERARCHICAL = {
    "schools_centred": partial(schools, centred=True),
    "schools_noncentred": partial(schools, centred=False),
    "herds": herds,
    "tiny_binary_clusters": partial(mixed_logit, "MASS::bacteria", "y", ["trt", "week"], ["ID"]),
    "crossed_effects": partial(
        mixed_logit, "lme4::VerbAgg", "r2", ["Anger", "Gender", "btype", "situ"], ["id", "item"]
    ),
    "correlated_slopes": correlated_slopes,
}
