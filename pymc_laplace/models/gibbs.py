"""Albert and Chib's Gibbs sampler for the latent probit model, as a PyMC step method."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.step_methods.compound import BlockedStep
from scipy import linalg, sparse

from pymc_laplace.data.columns import examples
from pymc_laplace.models.blueprint import find_blueprint, get_blueprint
from pymc_laplace.truncated import truncated_normal

_OTHERWISE = "or leave out step= to use NUTS"
_NOT_NORMAL = (
    "AlbertChib needs a normal or flat prior on beta. Use the default, prior_precision=, or a "
    f"Normal or MvNormal as prior=, {_OTHERWISE}."
)


class AlbertChib(BlockedStep):
    """Gibbs step for ``probit_model(latent=True)``: ``pm.sample(step=AlbertChib())``.

    It draws z given β from normals truncated to the side that y names, then β given z from
    N(V(Xᵀz + Pμ), V), where V = (XᵀX + P)⁻¹ and the prior is N(μ, P⁻¹). There is nothing to tune,
    but it mixes slowly when a class is rare or the classes are nearly separated.

    Parameters
    ----------
    vars : list, optional
        `beta` and `z`, which are the default.
    model : pymc.Model, optional
        A latent probit with a normal or flat prior and no groups, by default the model in context.
    rng : int or numpy.random.Generator, optional
        `pymc.sample` replaces it with one from its own ``random_seed``.
    blocked : bool
        Part of PyMC's interface; it must be True.
    """

    name = "albert_chib"

    def __init__(
        self,
        vars: Any = None,
        *,
        model: pm.Model | None = None,
        rng: int | np.random.Generator | None = None,
        blocked: bool = True,
    ) -> None:
        self._model = model = pm.modelcontext(model)
        _check_model(model)
        self.vars = [model.rvs_to_values[model[name]] for name in ("beta", "z")]
        self.var_names = [value.name for value in self.vars]
        if vars is not None and {model.rvs_to_values.get(v, v) for v in vars} != set(self.vars):
            raise ValueError("AlbertChib updates beta and z together. Leave out vars and blocked.")
        self.rng = np.random.default_rng(rng)
        self._prior_precision, self._prior_shift = _normal_prior(model)
        self._read_data()

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Start a chain on the model's present data, which `pm.set_data` may have changed."""
        super().setup_chain(rng, tune, draws)
        self._read_data()

    def step(self, point: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[dict]]:
        """Draw z given β, then β given z."""
        eta = self._X @ point["beta"] + self._offset
        z = truncated_normal(self.rng, eta, 1.0, *self._bounds)
        shift = self._X.T @ (z - self._offset) + self._prior_shift
        white = linalg.solve_triangular(self._root, shift, lower=True)
        white += self.rng.standard_normal(len(white))
        beta = linalg.solve_triangular(self._root, white, lower=True, trans="T")
        # PyMC holds z as the log of its distance from zero, which far in a tail may round to 0.
        log_distance = np.log(np.maximum(np.abs(z), np.finfo(np.float64).tiny))
        return point | dict(zip(self.var_names, (beta, log_distance), strict=True)), [{}]

    def _read_data(self) -> None:
        model, blueprint = self._model, get_blueprint(self._model)
        if "X" in model.named_vars:
            X = model["X"].get_value(borrow=True)
        else:  # sparse, and so not one of the model's variables
            X = blueprint.encoding.encode(blueprint.training.X)
        if blueprint.intercept:
            blocks = [np.ones((X.shape[0], 1)), X]
            X = sparse.hstack(blocks, format="csr") if sparse.issparse(X) else np.hstack(blocks)
        y = model["y_data"].get_value()
        self._X, self._offset = X, model["offset"].get_value() if blueprint.has_offset else 0.0
        self._bounds = np.where(y, 0.0, -np.inf), np.where(y, np.inf, 0.0)
        precision = np.asarray(X.T @ X + self._prior_precision)
        self._root, failed_at = linalg.lapack.dpotrf(precision, lower=True)
        # A pivot that is only rounding error marks a column that earlier ones determine.
        lost = self._root.diagonal() ** 2 <= 1e-14 * precision.diagonal()
        if failed_at or lost.any():
            feature = blueprint.features[failed_at - 1 if failed_at else lost.argmax()]
            raise ValueError(
                f"Column {feature!r} is collinear with the others, and the prior does not tell "
                "them apart. Drop or centre it, or use a narrower prior."
            )


def _check_model(model: pm.Model) -> None:
    blueprint = find_blueprint(model)
    if blueprint is None or not blueprint.link.is_binary or "z" not in model.named_vars:
        raise ValueError(f"AlbertChib needs a probit_model(latent=True). Use one, {_OTHERWISE}.")
    if blueprint.groups:
        raise ValueError(f"AlbertChib cannot sample group effects. Drop groups=, {_OTHERWISE}.")
    if blueprint.encoding.smooths:
        raise ValueError(f"AlbertChib cannot sample a smooth's sd. Use bs() for s(), {_OTHERWISE}.")
    if model["beta"] not in model.free_RVs:
        raise ValueError(_NOT_NORMAL)
    terms = {variable.name for variable in model.basic_RVs + model.potentials}
    if added := sorted(terms - {"beta", "y", "z"}):
        raise ValueError(
            f"AlbertChib would ignore {examples(added)}, which the model has gained since it was "
            f"built. Build it afresh, {_OTHERWISE}."
        )


def _normal_prior(model: pm.Model) -> tuple[np.ndarray, np.ndarray]:
    """Read P and Pμ off the prior's gradient, P(μ − β), so that any normal prior will do."""
    refusal = ValueError(_NOT_NORMAL)
    if model.rvs_to_transforms[model["beta"]] is not None:
        raise refusal
    size = len(get_blueprint(model).features)
    beta = pt.vector("beta", shape=(size,))
    logp = pm.logp(model["beta"], beta).sum()
    slope = pytensor.grad(logp, beta, disconnected_inputs="ignore")
    # A few calls do not repay compilation.
    evaluate = pytensor.function(
        [beta], [logp, slope], mode="FAST_COMPILE", on_unused_input="ignore"
    )
    with np.errstate(all="ignore"):
        shift = evaluate(np.zeros(size))[1]
        precision = np.array([shift - evaluate(unit)[1] for unit in np.eye(size)])
        # Only a normal's gradient is linear, near its mean and far from it on both sides.
        sd = np.where(precision.diagonal() > 0, precision.diagonal(), 1) ** -0.5
        direction = sd * np.random.default_rng(0).standard_normal(size)
        for point in np.outer([1, -1, 100, -100], direction):
            density, found = evaluate(point)
            tolerance = 1e-6 * (np.abs(shift) + np.abs(precision) @ np.abs(point))
            if (
                not np.isfinite(density)
                or not (abs(shift - precision @ point - found) <= tolerance).all()
            ):
                raise refusal
    return precision, shift
