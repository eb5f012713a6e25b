"""Other libraries' maximum-likelihood fits, each run until it agrees with a given mode."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import LogisticRegression

from tests.benchmarks import measure
from tests.benchmarks.cases import with_ones

# In posterior sd, for every coefficient.
SAME_MODE = 0.05
TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-10)


@dataclass(frozen=True)
class Estimate:
    name: str
    seconds: float
    distance: float

    @property
    def agrees(self):
        return self.distance < SAME_MODE


# Each function below returns solvers by name. A solver maps a tolerance to coefficients that are
# laid out as `beta` is. They come in order of their usual speed, to cut the slower ones short.


def scikit_learn(X, y, solvers=("lbfgs", "newton-cg", "newton-cholesky"), **model):
    def solve(solver, tol):
        settings = {"alpha": 0, "solver": solver, "tol": tol, "max_iter": 1000} | model
        fit = LogisticRegression(**settings).fit(X, y)
        beta = np.vstack([fit.intercept_, fit.coef_.T]) if fit.fit_intercept else fit.coef_.T
        return beta if beta.shape[1] == 1 else beta[:, 1:] - beta[:, :1]

    return {f"scikit-learn {solver}": partial(solve, solver) for solver in solvers}


def glum(X, y):
    def solve(tol):
        fit = GeneralizedLinearRegressor(family="binomial", alpha=0, gradient_tol=tol).fit(X, y)
        return np.r_[fit.intercept_, fit.coef_]

    # Only its default solver: its L-BFGS passes an argument that SciPy has removed.
    return {"glum": solve}


def statsmodels(family, X, y, methods=("lbfgs", "newton")):
    X = with_ones(X)

    def solve(method, tol):
        stop = {"tol": tol} if method == "newton" else {"pgtol": tol, "factr": 10}
        model = getattr(sm, family)(y, X, check_rank=False)
        return model.fit(method=method, maxiter=1000, disp=False, skip_hessian=True, **stop).params

    return {f"statsmodels {method}": partial(solve, method) for method in methods}


def fastest(solvers, mode, sd, options):
    """Return the fastest estimate that agrees with the mode or, if none does, the nearest."""
    tried, best = [], np.inf
    for name, solve in solvers.items():
        for tol in TOLERANCES:
            try:
                # A solver that is well behind the best so far cannot win.
                with measure.deadline(1.5 * best) if best < np.inf else nullcontext():
                    seconds, beta = measure.timed(partial(solve, tol))
            except measure.Unfinished:
                break
            distance = np.abs((np.ravel(beta) - mode) / sd).max()
            if distance < SAME_MODE and seconds < min(1.5 * best, 2):
                seconds, _ = options.time(partial(solve, tol))
            tried.append(Estimate(name, seconds, distance))
            if tried[-1].agrees:
                best = min(best, seconds)
            # A tighter tolerance can only be slower.
            if seconds >= best:
                break
    return min(tried, key=lambda one: (0, one.seconds) if one.agrees else (1, one.distance))
