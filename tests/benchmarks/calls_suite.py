"""Every public call at its defaults, warm, on a simulated loan book: five raw numeric columns (from
rates of 0.004 to incomes of 40,000, some correlated by 0.97), one text column, and an outcome that
occurs in about 4% of rows. scikit-learn's peers get the columns encoded and standardised, and give
a point estimate where ours give a posterior. Plots include drawing the figure. Imports are timed in
fresh processes, ours after PyMC's. Targets are multiples of scikit-learn's time: for intervals,
`loo` and `marginal_effects`, a tenth of the multiple of its `predict_proba` that 0.1.0 took.
"""

import subprocess
import sys
from functools import partial
from unittest import mock

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import statsmodels.api as sm
from sklearn.calibration import CalibrationDisplay
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

import pymc_laplace as pml
from tests.benchmarks import measure, simulate
from tests.benchmarks.cases import as_matrix, with_ones
from tests.benchmarks.report import Row, duration, growth, race
from tests.benchmarks.sampler import default_fit

PACKAGES = ("arviz", "scikit-learn", "statsmodels")
SMALL = 200
# The most that a call may take, as a multiple of its peer's time.
SMALL_TARGETS = {'`logistic_model`, `laplace_fit` "auto"': 15}
LARGE_TARGETS = {
    "`predict_proba`": 20,
    "`predict_proba`, intervals": 154,
    "`loo`": 254,
    "`marginal_effects`": 33,
}
IMPORTS = """
from time import perf_counter as now
start = now()
import pymc
between = now()
import pymc_laplace as pml
imported = now()
import numpy as np
rng = np.random.default_rng(0)
pml.laplace_fit(pml.logistic_model(rng.normal(size=(200, 3)), rng.random(200) < 0.5), quiet=True)
print(imported - between, now() - between, between - start)
"""


def imports(options):
    command = [sys.executable, "-c", IMPORTS]
    runs = [subprocess.check_output(command).split() for _ in range(options.size(5, 1))]
    ours, with_fit, theirs = np.median(np.array(runs).astype(float), axis=0)
    yield growth("`import pymc_laplace`", ours, "`import pymc`", theirs)
    yield growth("The same, and a first fit", with_fit, "`import pymc`", theirs, most=0.5)


def loo_shortcut(options):
    rows = options.size(200_000, 5000)
    model = pml.logistic_model(*simulate.loans(rows)[:2])
    call = partial(pml.loo, default_fit(model), model)
    measure.timed(call)
    ours, quick = options.time(call, budget=0.7)
    with mock.patch("pymc_laplace.posterior.loo._FEW_DENSITIES", np.inf):
        theirs, full = measure.timed(call)
    note = f"elpd differs by {abs(quick.elpd - full.elpd):.3f}"
    yield race(f"`loo` by sigma points, {rows:,} rows", ours, "every draw", theirs, 10, note)


def drawn(plot, *arguments, **options):
    def call():
        plot(*arguments, **options).figure.canvas.draw()
        plt.close("all")

    return call


def fitting(X, y, grade):
    """Yield each call's name, the call and, where there is one, a peer's name and call."""
    numeric, encoded, table = X.drop(columns="region"), as_matrix(X), X.assign(default=y)
    logistic = "scikit-learn", lambda: LogisticRegression().fit(encoded, y)

    def fit(build, *data, **options):
        return lambda: pml.laplace_fit(build(*data), random_seed=0, quiet=True, **options)

    formula = "default ~ np.log(income) + debt + age * region"
    yield "`logistic_model`", lambda: pml.logistic_model(X, y)
    yield "`logistic_model`, formula", lambda: pml.logistic_model(formula, table)
    for approximation in ("normal", "student_t", "auto"):
        call = fit(pml.logistic_model, X, y, approximation=approximation)
        yield f'`logistic_model`, `laplace_fit` "{approximation}"', call, *logistic
    yield (
        "`probit_model`, `laplace_fit`",
        fit(pml.probit_model, X, y),
        "statsmodels",
        lambda: sm.Probit(y, with_ones(encoded)).fit(disp=False),
    )
    yield (
        "`softmax_model`, `laplace_fit`",
        fit(pml.softmax_model, X, grade),
        "scikit-learn",
        lambda: LogisticRegression().fit(encoded, grade),
    )
    ranks = np.unique(grade, return_inverse=True)[1]
    yield "`ordinal_model`, `laplace_fit`", fit(pml.ordinal_model, X, ranks)
    yield (
        "`generative_model`, `laplace_fit`",
        fit(pml.generative_model, numeric, y),
        "scikit-learn",
        lambda: LinearDiscriminantAnalysis().fit(numeric, y),
    )
    yield "`LaplaceClassifier.fit`", lambda: pml.LaplaceClassifier().fit(X, y), *logistic

    def gibbs():
        with pml.probit_model(X, y, latent=True):
            brief = {"tune": 0, "chains": 1, "compute_convergence_checks": False}
            pm.sample(100, step=pml.AlbertChib(), var_names=["beta"], progressbar=False, **brief)

    yield "`AlbertChib`, 100 sweeps", gibbs


def using(X, y):
    model, encoded = pml.logistic_model(X, y), as_matrix(X)
    idata = default_fit(model)
    normal = pml.laplace_fit(model, approximation="normal", random_seed=0, quiet=True)
    rival = default_fit(pml.logistic_model(X[["income", "debt"]], y))
    classifier, point = pml.LaplaceClassifier().fit(X, y), LogisticRegression().fit(encoded, y)
    logit = sm.Logit(y, with_ones(encoded)).fit(disp=False)
    predict = partial(pml.predict_proba, idata, X, model=model)
    p, plug_in = predict(), ("scikit-learn", partial(point.predict_proba, encoded))

    def arviz_loo():
        return az.loo(pm.compute_log_likelihood(idata.copy(), model=model, progressbar=False))

    yield "`predict_proba`", predict, *plug_in
    yield "`predict_proba`, intervals", partial(predict, ci_prob=0.9), *plug_in
    yield "`LaplaceClassifier.predict_proba`", partial(classifier.predict_proba, X), *plug_in
    yield "`decide`", partial(pml.decide, p, [[0, 20], [1, 5], [2, 0]])
    # ArviZ needs all the rows × draws log-likelihoods in memory.
    yield (
        "`loo`",
        partial(pml.loo, idata, model),
        *(("ArviZ", arviz_loo) if len(X) <= SMALL else plug_in),
    )
    yield "`kfold`, 3 folds", partial(pml.kfold, model, folds=3, random_seed=0)
    yield "`summary`", partial(pml.summary, idata)
    yield "`model_probabilities`", partial(pml.model_probabilities, {"all": idata, "two": rival})
    yield "`odds_ratios`", partial(pml.odds_ratios, idata, model=model)
    effects = partial(pml.marginal_effects, idata, model=model)
    yield (
        "`marginal_effects`",
        effects,
        *(("statsmodels", logit.get_margeff) if len(X) <= SMALL else plug_in),
    )
    yield "`add_derived`", partial(pml.add_derived, idata, odds=lambda draws: np.exp(draws["beta"]))
    yield "`compare_posteriors`", partial(pml.compare_posteriors, {"normal": normal}, idata)
    yield "`plot_comparison`", drawn(pml.plot_comparison, {"normal": normal}, idata)
    pair = ["beta[income]", "beta[debt]"]
    yield "`plot_contours`", drawn(pml.plot_contours, {"normal": normal}, idata, var_names=pair)
    yield "`plot_probability`", drawn(pml.plot_probability, idata, "debt", model=model)
    regions = drawn(pml.plot_decision_regions, idata, ["income", "debt"], model=model)
    yield "`plot_decision_regions`", regions
    yield (
        "`plot_calibration`",
        drawn(pml.plot_calibration, p, y),
        "scikit-learn",
        drawn(lambda: CalibrationDisplay.from_predictions(y, p.to_numpy()[:, 1]).ax_),
    )


def warm_time(call, rows, options):
    seconds, _ = measure.timed(call)
    # After the small table, a long first call on the large one has nothing left to load.
    is_warm = rows > SMALL and seconds > 1
    return seconds if is_warm or options.quick else options.time(call, budget=0.7)[0]


def time_calls(rows, options):
    X, y, grade = simulate.loans(rows)
    _, calls = measure.timed(lambda: [*fitting(X, y, grade), *using(X, y)])
    for name, call, *peer in calls:
        case, ours = f"{name}, {rows:,} rows", warm_time(call, rows, options)
        most = (SMALL_TARGETS if rows == SMALL else LARGE_TARGETS).get(name)
        if not peer:
            yield Row(case, duration(ours))
        elif most:
            yield growth(case, ours, peer[0], warm_time(peer[1], rows, options), most)
        else:
            yield race(case, ours, peer[0], warm_time(peer[1], rows, options))
    timed = " ".join(name for name, *_ in calls)
    for name in pml.__all__:
        if f"`{name}`" not in timed and not name.endswith(("Error", "Warning")):
            yield Row(f"`{name}`, {rows:,} rows", "not timed")


def run(options):
    plt.switch_backend("agg")
    small, large = partial(time_calls, SMALL), partial(time_calls, options.size(200_000, 1000))
    return options.each({"import": imports, "loo": loo_shortcut, "small": small, "large": large})
