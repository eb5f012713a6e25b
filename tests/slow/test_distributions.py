"""Every distribution and transform in PyMC has PyMC's density, inside its support and outside."""

import inspect

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from differential import PYTHON, check_model
from pymc.distributions import transforms
from scipy import sparse

from pymc_laplace.compat import has_own_transform

pytestmark = pytest.mark.filterwarnings("ignore")

COV = np.array([[2.0, 0.5, 0.2], [0.5, 1.0, 0.1], [0.2, 0.1, 1.5]])
CHAIN = np.eye(3, k=1) + np.eye(3, k=-1)
SHARES = np.array([0.2, 0.3, 0.5])
LOCATED = {"mu": 0.5, "sigma": 1.2}

# Floats become parameters, which differ from row to row.
UNIVARIATE = {
    "AsymmetricLaplace": {"kappa": 1.5, "mu": 0.5, "b": 1.2},
    "Bernoulli": {"p": 0.4},
    "Beta": {"alpha": 2.0, "beta": 3.0},
    "BetaBinomial": {"alpha": 2.0, "beta": 3.0, "n": 5},
    "Binomial": {"n": 5, "p": 0.4},
    "Cauchy": {"alpha": 0.5, "beta": 1.2},
    "ChiSquared": {"nu": 3.0},
    "DiscreteUniform": {"lower": 1, "upper": 5},
    "DiscreteWeibull": {"q": 0.5, "beta": 1.2},
    "ExGaussian": {**LOCATED, "nu": 1.5},
    "Exponential": {"lam": 1.2},
    "Gamma": {"alpha": 2.0, "beta": 3.0},
    "Geometric": {"p": 0.4},
    "Gumbel": {"mu": 0.5, "beta": 1.2},
    "HalfCauchy": {"beta": 1.2},
    "HalfNormal": {"sigma": 1.2},
    "HalfStudentT": {"nu": 4.0, "sigma": 1.2},
    "HurdleGamma": {"psi": 0.5, "alpha": 2.0, "beta": 3.0},
    "HurdleLogNormal": {"psi": 0.5, **LOCATED},
    "HurdleNegativeBinomial": {"psi": 0.5, "mu": 2.0, "alpha": 3.0},
    "HurdlePoisson": {"psi": 0.5, "mu": 2.0},
    "HyperGeometric": {"N": 10, "k": 4, "n": 5},
    "InverseGamma": {"alpha": 3.0, "beta": 2.0},
    "Kumaraswamy": {"a": 2.0, "b": 3.0},
    "Laplace": {"mu": 0.5, "b": 1.2},
    "LogNormal": LOCATED,
    "Logistic": {"mu": 0.5, "s": 1.2},
    "LogitNormal": LOCATED,
    "Moyal": LOCATED,
    "NegativeBinomial": {"mu": 2.0, "alpha": 3.0},
    "Normal": LOCATED,
    "Pareto": {"alpha": 2.0, "m": 1},
    "Poisson": {"mu": 2.0},
    "Rice": {"nu": 2.0, "sigma": 1.2},
    "SkewNormal": {**LOCATED, "alpha": 2.0},
    "SkewStudentT": {"a": 2.0, "b": 3.0, **LOCATED},
    "StudentT": {"nu": 4.0, **LOCATED},
    "Triangular": {"lower": -2, "c": 0.5, "upper": 3},
    "TruncatedNormal": {**LOCATED, "lower": -1, "upper": 3},
    "Uniform": {"lower": -1, "upper": 3},
    "VonMises": {"mu": 0.5, "kappa": 2.0},
    "Wald": {"mu": 1.5, "lam": 2.0},
    "Weibull": {"alpha": 2.0, "beta": 3.0},
    "ZeroInflatedBinomial": {"psi": 0.5, "n": 5, "p": 0.4},
    "ZeroInflatedNegativeBinomial": {"psi": 0.5, "mu": 2.0, "alpha": 3.0},
    "ZeroInflatedPoisson": {"psi": 0.5, "mu": 2.0},
}


def normal(**options):
    return pm.Normal.dist(0, 1, **options)


# Functions of a positive scalar s and a vector v, both free.
OTHERS = {
    "AR": lambda s, v: {"rho": v[:2] / 4, "sigma": s, "init_dist": normal(shape=2), "shape": 6},
    "CAR": lambda s, v: {"mu": v, "W": sparse.csr_matrix(CHAIN), "alpha": s / 2, "tau": s},
    "Categorical": lambda s, v: {"logit_p": v * np.arange(5)[:, None]},
    "Dirichlet": lambda s, v: {"a": s + v, "shape": (2, 3)},
    "DirichletMultinomial": lambda s, v: {"n": 6, "a": s + v, "shape": (2, 3)},
    "EulerMaruyama": lambda s, v: {
        "dt": 0.1,
        "sde_fn": lambda x, a, b: (-a * x, b),
        "sde_pars": (v[0], s),
        "init_dist": normal(),
        "shape": 5,
    },
    "GARCH11": lambda s, v: {
        "omega": s,
        "alpha_1": v[0],
        "beta_1": v[1],
        "initial_vol": s,
        "shape": 6,
    },
    "GaussianRandomWalk": lambda s, v: {"mu": v[0], "sigma": s, "init_dist": normal(), "steps": 4},
    "ICAR": lambda s, v: {"W": CHAIN.astype(int), "sigma": s},
    "Interpolated": lambda s, v: {"x_points": np.arange(4.0), "pdf_points": np.r_[1, 3, 2, 1.0]},
    "KroneckerNormal": lambda s, v: {
        "mu": v[[0, 1, 2] * 2],
        "covs": [s * COV[:2, :2], COV],
        "sigma": s,
    },
    "LKJCorr": lambda s, v: {"n": 3, "eta": 2},
    "LKJCholeskyCov": lambda s, v: {"n": 3, "eta": 2, "sd_dist": pm.HalfNormal.dist(s, shape=3)},
    "MatrixNormal": lambda s, v: {
        "mu": v + np.eye(3),
        "rowcov": s * COV,
        "colcov": COV + pt.diag(v**2),
    },
    "Mixture": lambda s, v: {
        "w": pt.special.softmax(v, axis=-1),
        "comp_dists": pm.Poisson.dist(s + v),
        "shape": 5,
    },
    "Multinomial": lambda s, v: {"n": 6, "p": pt.special.softmax(v, axis=-1), "shape": (4, 3)},
    "MvGaussianRandomWalk": lambda s, v: {
        "mu": v,
        "cov": s * COV,
        "init_dist": pm.MvNormal.dist(np.zeros(3), COV),
        "steps": 3,
    },
    "MvNormal": lambda s, v: {"mu": v, "cov": s * COV + pt.diag(v), "shape": (4, 3)},
    "MvStudentT": lambda s, v: {"nu": 3 * s, "mu": v, "scale": s * COV, "shape": (4, 3)},
    "MvStudentTRandomWalk": lambda s, v: {
        "nu": 3 * s,
        "mu": v,
        "scale": s * COV,
        "init_dist": pm.MvNormal.dist(np.zeros(3), COV),
        "steps": 3,
    },
    "NormalMixture": lambda s, v: {"w": SHARES, "mu": v, "sigma": s, "shape": 5},
    "OrderedLogistic": lambda s, v: {"eta": s * np.arange(5) / 3, "cutpoints": v + np.arange(3)},
    "OrderedMultinomial": lambda s, v: {
        "eta": s * np.arange(5) / 3,
        "cutpoints": v + np.arange(3),
        "n": 4,
    },
    "OrderedProbit": lambda s, v: {"eta": s * np.arange(5) / 3, "cutpoints": v + np.arange(3)},
    "RandomWalk": lambda s, v: {
        "init_dist": normal(),
        "innovation_dist": pm.Laplace.dist(v[0], s),
        "steps": 4,
    },
    "StickBreakingWeights": lambda s, v: {"alpha": s, "K": 3},
    "Wishart": lambda s, v: {"nu": 4 + s, "V": COV},
    "ZeroSumNormal": lambda s, v: {"sigma": s, "shape": (3, 4), "n_zerosum_axes": 2},
    "Flat": lambda s, v: {"shape": 2},
    "HalfFlat": lambda s, v: {"shape": 2},
    "CustomDist": lambda s, v: {"dist": lambda size: pt.exp(normal(size=size)) + 1, "shape": 3},
}
UNOBSERVED = {"Flat", "HalfFlat", "ICAR", "LKJCholeskyCov", "LKJCorr", "CAR"}
ELSEWHERE = {
    *("Censored", "Truncated"),  # below
    *("Continuous", "Discrete", "Distribution", "SymbolicRandomVariable"),  # base classes
    *("DensityDist", "Lognormal", "WishartBartlett"),  # other names
    *("DiracDelta", "Simulator"),  # no smooth density
    "PolyaGamma",  # needs another package
}
DIFFERENTIABLE_ONCE = {"GARCH11", "Rice", "VonMises"}


def parameters(values):
    rows = np.array([0, 1, 2, 0, 1, 2])
    return {
        name: value + 0.3 * pm.Normal(name, shape=3)[rows] if isinstance(value, float) else value
        for name, value in values.items()
    }


def sample(distribution):
    return pm.draw(distribution, random_seed=3, mode=PYTHON)


def test_no_distribution_is_left_out():
    classes = {n for n in pm.distributions.__all__ if inspect.isclass(getattr(pm, n, None))}
    assert classes - {*UNIVARIATE, *OTHERS, *ELSEWHERE} == set()


@pytest.mark.parametrize("name", UNIVARIATE)
def test_univariate(name):
    family, values = getattr(pm, name), UNIVARIATE[name]
    y = sample(family.dist(**values, shape=6))
    with pm.Model() as model:
        pm.Normal("other")
        given = parameters(values)
        family("y", **given, shape=6, observed=y)
        if y.dtype.kind == "f" and "Hurdle" not in name:
            family("transformed", **values)
            family("plain", **values, default_transform=None, initval=y[0])
    check_model(model, spreads=(0.01, 0.5, 3.0), second=name not in DIFFERENTIABLE_ONCE)


@pytest.mark.parametrize("wrapper", [pm.Censored, pm.Truncated])
@pytest.mark.parametrize(
    "name",
    [
        "Beta",
        "Gamma",
        "InverseGamma",
        "LogNormal",
        "NegativeBinomial",
        "Poisson",
        "StudentT",
        "Weibull",
    ],
)
def test_censored_and_truncated(name, wrapper):
    family, values = getattr(pm, name), UNIVARIATE[name]
    y = np.sort(sample(family.dist(**values, shape=60)))[5::10]
    with pm.Model() as model:
        wrapper("y", family.dist(**parameters(values)), lower=y[0], upper=y[-1], observed=y)
    check_model(model, spreads=(0.1, 2.0))


@pytest.mark.parametrize("name", OTHERS)
def test_multivariate_and_composite(name):
    family, start = getattr(pm, name), np.array([0.3, 0.4, 0.5])
    with pm.Model() as model:
        options = OTHERS[name](pm.Normal("s", 1.0), pm.Normal("v", start))
        if name in UNOBSERVED:
            family("y", **options)
        else:
            y = sample(
                family.dist(**OTHERS[name](pt.constant(1.0, dtype=float), pt.constant(start)))
            )
            family("y", **options, observed=y)
            if y.dtype.kind == "f" and name not in ("CustomDist", "Interpolated"):
                family("free", **options, initval=y)
    check_model(model, spreads=(0.02, 1.0), second=name not in DIFFERENTIABLE_ONCE)


TRANSFORMS = {
    "Chain": lambda: transforms.Chain([transforms.log, transforms.ordered]),
    "Interval": lambda: transforms.Interval(0.1, 0.9),
    "ZeroSumTransform": None,
    "CholeskyCovPacked": None,
    "CholeskyCorrTransform": None,
    "CholeskyCovTransform": None,
    "Transform": None,
    **{
        name: lambda name=name: getattr(transforms, name)
        for name in ("circular", "log", "log_exp_m1", "logodds", "ordered", "simplex", "sum_to_1")
    },
    "Ordered": lambda: transforms.Ordered(positive=True),
}


def test_no_transform_is_left_out():
    # Those without an entry are the defaults of distributions above.
    assert set(transforms.__all__) - set(TRANSFORMS) == set()


@pytest.mark.parametrize("name", [name for name in transforms.__all__ if TRANSFORMS.get(name)])
def test_transform(name):
    with pm.Model() as model:
        options = {"transform": TRANSFORMS[name](), "initval": SHARES}
        pm.Normal("x", pm.Normal("mu"), 2, shape=3, **options)
    check_model(model)


def labelled(values, *dims):
    return pmd.as_xtensor(np.asarray(values), dims=dims)


DIMS = {
    "CustomDist": lambda s: {
        "dist": lambda extra_dims: pmd.math.exp(pmd.Normal.dist(dim_lengths=extra_dims)),
        "observed": labelled(SHARES, "a"),
    },
    "Multinomial": lambda s: {
        "n": 4,
        "p": pmd.math.softmax(s * labelled(SHARES, "a"), dim="a"),
        "core_dims": "a",
        "observed": labelled([1, 1, 2], "a"),
    },
    "Categorical": lambda s: {
        "p": pmd.math.softmax(s * labelled(SHARES, "a"), dim="a"),
        "core_dims": "a",
        "observed": labelled([0, 2, 1], "b"),
    },
    "Censored": lambda s: {
        "dist": pmd.Normal.dist(s, 1),
        "lower": 0,
        "upper": 2,
        "observed": labelled([0, 1, 2.0], "a"),
    },
    "Dirichlet": lambda s: {"a": s * labelled(SHARES, "a"), "core_dims": "a"},
    "Flat": lambda s: {"dims": "a"},
    "HalfFlat": lambda s: {"dims": "a"},
    "LKJCorr": lambda s: {"eta": 2, "core_dims": ("a", "b")},
    "MvNormal": lambda s: {
        "mu": s * labelled(SHARES, "a"),
        "cov": s * labelled(COV, "a", "b"),
        "core_dims": ("a", "b"),
    },
    "ZeroSumNormal": lambda s: {"sigma": s, "core_dims": "a"},
}
DIMS_NAMES = [
    name
    for name, value in vars(pmd).items()
    if inspect.isclass(value) and hasattr(value, "dist") and name not in ELSEWHERE - set(DIMS)
    if "Distribution" not in name and not name.startswith("Regular")
]


@pytest.mark.parametrize("name", DIMS_NAMES)
def test_named_dimensions(name):
    with pm.Model(coords={"a": range(3), "b": range(3)}) as model:
        s = pmd.LogNormal("s", 0, 0.1)
        if name in DIMS:
            options = DIMS[name](s)
        else:
            values = UNIVARIATE[name]
            options = {k: v * s if isinstance(v, float) else v for k, v in values.items()}
            y = sample(getattr(pm, name).dist(**values, shape=3))
            options |= {"dims": "a"} if y.dtype.kind == "f" else {"observed": labelled(y, "a")}
        getattr(pmd, name)("y", **options)
    assert not any(has_own_transform(model, rv) for rv in model.free_RVs)
    # PyMC cannot build its own gradient in a flat variable with named dimensions.
    gradient = "only ours" if name == "Flat" else True
    check_model(model, (0.1, 1.0), name not in DIFFERENTIABLE_ONCE, gradient)
