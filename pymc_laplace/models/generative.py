"""Gaussian classes: a model of the predictors given the class.

A row of class k is whitened as `root @ (x - sample mean of k) / pooled sd - whitened_mu[k]`, where
`root` is a triangular root of the precision. In these parameters the log density needs no inverse,
does not depend on units, and is exactly Gaussian in all but the root's diagonal.
"""

from dataclasses import replace
from typing import Any, get_args, override

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_laplace.data.columns import as_coordinate, examples
from pymc_laplace.models.blueprint import Covariance
from pymc_laplace.models.class_statistics import ClassStatistics, class_statistics
from pymc_laplace.models.design import Design
from pymc_laplace.models.distributions import BuiltRV
from pymc_laplace.models.graph_data import add_data
from pymc_laplace.models.lazy_design import make_design
from pymc_laplace.models.links import link_named
from pymc_laplace.models.recipe import make_recipe

# The prior on a class mean is worth this many rows, as in mclust.
_MEAN_PRECISION = 0.01
# Beyond this many numbers in X, a density summed row by row is what a fit spends its time on.
_POINTWISE_SIZE = 5_000
# The scatter matrices alone would be large before `laplace_fit` could refuse such a model.
_MAX_COVARIANCE_PARAMETERS = 10_000


def generative_model(
    X: Any,
    y: Any,
    *,
    covariance: Covariance = "shared",
    concentration: float | np.ndarray = 1.0,
    pointwise: bool | None = None,
) -> pm.Model:
    """Build a classifier from Gaussian classes: P(c | x) ∝ N(x; mu_c, Σ_c) shares_c.

    The prior is conjugate and does not depend on units: Σ is inverse Wishart with d + 2 degrees of
    freedom and mean equal to the diagonal of the pooled sample covariance, and mu_c is normal about
    the class's sample mean with covariance 100 Σ_c.

    Parameters
    ----------
    X, y
        As in `logistic_model`, with numeric predictors and two or more classes.
    covariance : {"shared", "diagonal", "full"}, default "shared"
        One matrix for all classes (linear discriminant analysis), independent columns within each
        class (naive Bayes), or a matrix for each class (quadratic discriminant analysis).
    concentration : float or array, default 1
        Of the Dirichlet prior on the class shares: one number, or one for each class.
    pointwise : bool, optional
        Whether "X" and "y" are observed variables, as the pointwise log-likelihood and predictive
        sampling need. Otherwise the same posterior comes from sufficient statistics, at a cost
        that does not grow with the rows. By default, true for a dense X of up to 5,000 numbers.

    Returns
    -------
    pymc.Model
        With `shares`, `mu`, and `covariance` or, if diagonal, `sigma`, in the user's units.
    """
    if covariance not in (kinds := get_args(Covariance.__value__)):
        raise ValueError(f"covariance must be one of {examples(kinds)}, not {covariance!r}.")
    # With an intercept, a column of ones or a formula's own is left out of X.
    design = make_design(make_recipe(X, y, link_named("generative"), True, None))
    blueprint = replace(design.blueprint, covariance=covariance)
    statistics = _checked_statistics(design, covariance)
    # The evidence is that of X too.
    design.fingerprint["predictors"] = [*statistics.means.ravel(), *statistics.pooled_sd]
    classes, X = len(blueprint.classes), design.arrays["X"]
    concentration = np.asarray(concentration, dtype=np.float64)
    if concentration.shape not in ((), (classes,)) or not (concentration > 0).all():
        raise ValueError(f"concentration must be a positive number, or {classes}: one per class.")
    if pointwise is None:
        pointwise = isinstance(X, np.ndarray) and X.size <= _POINTWISE_SIZE
    elif pointwise and not isinstance(X, np.ndarray):
        raise ValueError("pointwise=True needs a dense X in memory.")

    coords = {"class": as_coordinate(blueprint.classes), "feature": blueprint.features}
    with pm.Model(coords=coords, model=None) as model:
        shares = pm.Dirichlet("shares", np.full(classes, concentration), dims="class")
        root, log_det = _add_precision_root(covariance, classes, X.shape[1])
        shift = pm.Normal("whitened_mu", 0.0, _MEAN_PRECISION**-0.5, dims=("class", "feature"))
        _add_moments(root, shift, statistics, covariance)
        constant = log_det - np.log(statistics.pooled_sd * np.sqrt(2 * np.pi)).sum()
        if pointwise:
            _add_rows(design, statistics, shares, root, shift, constant)
        else:
            pm.Potential("y", pt.dot(statistics.counts, pt.log(shares)))
            pm.Potential("X", _total_logp(statistics, root, shift, constant))
    return blueprint.attach(model)


def _checked_statistics(design: Design, covariance: Covariance) -> ClassStatistics:
    encoding, classes = design.blueprint.encoding, len(design.blueprint.classes)
    if encoding.levels:
        raise ValueError(
            f"Column {examples(encoding.levels)} is categorical, but Gaussian classes need numbers."
            " Drop it, or use logistic_model or softmax_model."
        )
    if not (width := len(encoding.features)):
        raise ValueError("A generative model needs at least one predictor.")
    size = {"shared": 1, "diagonal": 0, "full": classes}[covariance] * width * (width + 1) // 2
    if size > _MAX_COVARIANCE_PARAMETERS:
        raise ValueError(
            f"covariance={covariance!r} on {width} columns has {size:,} parameters; the limit is "
            f"{_MAX_COVARIANCE_PARAMETERS:,}. Use covariance='diagonal', or fewer columns."
        )
    statistics = class_statistics(design.arrays["X"], design.arrays["y"], classes, covariance)
    if (constant := statistics.pooled_sd == 0).any():
        raise ValueError(
            f"Column {examples(np.array(encoding.features)[constant])} does not vary within any "
            "class, so it has no Gaussian density. Drop it."
        )
    return statistics


def _add_precision_root(
    covariance: Covariance, classes: int, width: int
) -> tuple[TensorVariable, TensorVariable]:
    """Return Bartlett's root of a Wishart precision, shaped as the scatter, and its log det."""
    if covariance == "diagonal":
        squares = pm.ChiSquared("root_squares", 3, dims=("class", "feature"))
        return pt.sqrt(squares), pt.log(squares).sum(axis=-1) / 2
    model = pm.modelcontext(None)
    model.add_coord("other_feature", model.coords["feature"])
    by_class, matrices = (("class",), classes) if covariance == "full" else ((), 1)
    squares = pm.ChiSquared(
        "root_squares", width + 2 - np.arange(width), dims=(*by_class, "feature")
    ).reshape((matrices, width))
    entries = [pt.zeros((matrices, 1)), pt.sqrt(squares)]
    position = np.diag(1 + np.arange(width))
    if width > 1:
        above = np.triu_indices(width, 1)
        names = model.coords["feature"]
        model.add_coord("pair", [f"{names[i]}:{names[j]}" for i, j in zip(*above, strict=True)])
        upper = pm.Normal("root_upper", dims=(*by_class, "pair"))
        entries.append(upper.reshape((matrices, len(above[0]))))
        position[above] = 1 + width + np.arange(len(above[0]))
    root = pt.concatenate(entries, axis=1)[:, position.ravel()].reshape((matrices, width, width))
    return root, pt.log(squares).sum(axis=-1) / 2


def _add_moments(
    root: TensorVariable, shift: TensorVariable, statistics: ClassStatistics, covariance: Covariance
) -> None:
    """Add the classes' means and covariances in the user's units."""
    if covariance == "diagonal":
        sigma = pm.Deterministic("sigma", statistics.pooled_sd / root, dims=("class", "feature"))
        deviation = sigma * shift
    else:
        factor = statistics.pooled_sd[:, None] * pt.linalg.inv(root)
        deviation = (factor * shift[:, None]).sum(axis=-1)
        matrices, dims = factor @ factor.mT, ("class", "feature", "other_feature")
        if covariance == "shared":
            matrices, dims = matrices[0], dims[1:]  # type: ignore[assignment]
        pm.Deterministic("covariance", matrices, dims=dims)
    pm.Deterministic("mu", statistics.means + deviation, dims=("class", "feature"))


def _total_logp(
    statistics: ClassStatistics, root: TensorVariable, shift: TensorVariable, constant: Any
) -> TensorVariable:
    """Sum `_row_logp`; there is no cross term, as a class's residuals sum to zero."""
    sd = statistics.pooled_sd
    if root.ndim == 2:
        squares = root**2 * (statistics.scatter / sd**2)
    else:
        squares = (root @ (statistics.scatter / np.outer(sd, sd))) * root
    return (statistics.counts * (constant - (shift**2).sum(axis=-1) / 2)).sum() - squares.sum() / 2


def _add_rows(
    design: Design,
    statistics: ClassStatistics,
    shares: TensorVariable,
    root: TensorVariable,
    shift: TensorVariable,
    constant: TensorVariable,
) -> None:
    """Add the observed "y", and the observed "X" given the observed classes."""
    codes = add_data("y_data", design.arrays["y"], ("observation",))
    values = add_data("X_data", design.arrays["X"], ("observation", "feature"))
    pm.Categorical("y", shares, observed=codes, dims="observation")
    parameters = (codes, statistics.means, statistics.pooled_sd, root, shift, constant)
    rv = GaussianClassesRV.make(*parameters, options=(root.ndim,), size=codes.shape)
    pm.modelcontext(None).register_rv(rv, "X", observed=values, dims=("observation", "feature"))


class GaussianClassesRV(BuiltRV):
    """A row of predictors given its class. The option is the number of the root's dimensions."""

    name = "gaussian_classes"
    _print_name = ("GaussianClasses", r"\operatorname{GaussianClasses}")

    @override
    @classmethod
    def core_shapes(cls, options: tuple) -> str:
        return f"(),(k,d),(d),{'(k,d)' if options == (2,) else '(m,d,d)'},(k,d),(m)->(d)"

    @override
    @classmethod
    def draw(cls, options: tuple, rng: Any, size: Any, *parameters: Any) -> tuple[Any, Any]:
        codes, means, sd, root, shift, _ = parameters
        inverse = 1 / root if root.ndim == 2 else pt.linalg.inv(root)
        rng, whitened = pt.random.normal(shift[codes], rng=rng, return_next_rng=True)
        return rng, means[codes] + sd * _multiply(inverse, whitened, codes)

    @override
    def logp(self, value: TensorVariable, *parameters: Any) -> TensorVariable:
        return _row_logp(value, *parameters)


def _row_logp(
    x: Any, codes: Any, means: Any, sd: Any, root: Any, shift: Any, constant: Any
) -> TensorVariable:
    whitened = _multiply(root, (x - means[codes]) / sd, codes) - shift[codes]
    constant = constant[0] if constant.type.shape == (1,) else constant[codes]
    return constant - (whitened**2).sum(axis=-1) / 2


def _multiply(matrices: Any, rows: Any, codes: Any) -> TensorVariable:
    """Multiply each row by its class's matrix, which is diagonal, shared or its own."""
    if matrices.ndim == 2:
        return matrices[codes] * rows
    count, width, _ = matrices.type.shape
    if count == 1:
        return rows @ matrices[0].T
    # One matrix product, with each row placed among zeros in the columns of its class.
    placed = pt.eq(codes[:, None], pt.arange(count))[:, :, None] * rows[:, None]
    return placed.reshape((-1, count * width)) @ matrices.mT.reshape((count * width, width))
