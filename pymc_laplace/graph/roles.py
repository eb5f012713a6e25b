"""Find a model's random effects, and write them as standard variables times a scale."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.random import basic as random

from pymc_laplace.backend.tracing import evaluate
from pymc_laplace.compat import has_own_transform
from pymc_laplace.graph.convexity import LINEAR, PRODUCTS, form_of, op_name
from pymc_laplace.graph.start import as_tensors

# Positions of the location and the scale among each family's last inputs.
_LOCATION_SCALE: dict[type, tuple[int | None, int]] = {
    random.NormalRV: (-2, -1),
    random.LogNormalRV: (-2, -1),
    random.StudentTRV: (-2, -1),
    random.MvNormalRV: (-2, -1),
    ZeroSumNormalRV: (None, -2),
}
_LINEAR = LINEAR | PRODUCTS | {"Sub", "Neg"}
# What scales go through on their way to a covariance. Nothing here oscillates or jumps.
_SMOOTH = _LINEAR | {"Pow", "Sqr", "Sqrt", "Reciprocal", "Abs", "Sign", "Exp", "Log", "Ive", "Prod"}
_SMOOTH |= {"Clip", "Maximum", "Cholesky", "AllocDiag", "Switch", "GT", "GE", "SpecifyAssumptions"}
# Effects of known scale have a joint mode, so only their number is a reason to integrate them.
_MANY_EFFECTS = 1000


@dataclass
class Hierarchy:
    """The roles of a model's free variables. Those not listed are hyperparameters."""

    #: Integrated out and left out of `fit`, largest first.
    effects: list[Any] = field(default_factory=list)
    #: Added to the effects in a linear predictor, so integrated out with them.
    coefficients: list[Any] = field(default_factory=list)
    #: Rewritten in terms of standard variables.
    standardised: list[Any] = field(default_factory=list)
    #: Whether every hyperparameter only scales effects or noise.
    only_scales: bool = False


def family(rv: Any) -> Any:
    """Return the op of a random variable's distribution."""
    return getattr(rv.owner.op, "core_op", rv.owner.op)


def _positions(rv: Any) -> tuple[int | None, int] | None:
    return next((at for kind, at in _LOCATION_SCALE.items() if isinstance(family(rv), kind)), None)


def is_improper(rv: Any) -> bool:
    """Tell whether a variable's prior, or one that it is built from, has no finite integral."""
    parts = ancestors([rv], blockers=[v for v in ancestors(rv.owner.inputs) if v.name])
    kinds = (type(family(v)).__name__ for v in parts if v.owner and (v is rv or not v.name))
    return not {"FlatRV", "HalfFlatRV", "ICARRV"}.isdisjoint(kinds)


def _can_standardise(model: pm.Model, rv: Any) -> bool:
    # A transform of the user's own, such as `ordered`, changes the distribution.
    return _positions(rv) is not None and not has_own_transform(model, rv)


class _Flow:
    """Where each free variable goes in the model's generative graph."""

    def __init__(self, model: pm.Model) -> None:
        self.free = set(model.free_RVs)
        self.clients = defaultdict(list)
        for node in toposort(model.basic_RVs + model.potentials):
            for variable in node.inputs:
                self.clients[variable].append(node.outputs[-1])

    def parents(self, variables: Sequence[Any]) -> set:
        return self.free.intersection(ancestors(variables, blockers=self.free))

    def scale_parents(self, rv: Any) -> set:
        at = _positions(rv)
        return self.parents([rv.owner.inputs[at[1]]] if at else rv.owner.inputs)

    def is_scale(self, variable: Any, predictors: set) -> bool:
        """Tell whether a variable only sets spreads, smoothly, as an sd or a length scale does.

        A variable that is added to data is a location, and its basin may be as narrow as it likes.
        """
        seen, waiting = {variable}, [variable]
        while waiting:
            source = waiting.pop()
            for client in set(self.clients[source]) - seen:
                name = op_name(client)
                if hasattr(family(client), "ndim_supp") or name in ("Shape", "Shape_i"):
                    continue
                is_shift = name in ("Add", "Sub") and self._has_data(client) > self._has_data(
                    source
                )
                if is_shift or name not in (PRODUCTS if client in predictors else _SMOOTH):
                    return False
                if client not in predictors:
                    seen.add(client)
                    waiting.append(client)
        return True

    def is_intercept(self, rv: Any, size: int) -> bool:
        """Tell whether a variable is one number that is only added to others."""
        clients = self.clients[rv]
        while clients and all(op_name(client) == "DimShuffle" for client in clients):
            clients = [user for client in clients for user in self.clients[client]]
        return size == 1 and all(op_name(client) in ("Add", "Sub") for client in clients)

    def _has_data(self, variable: Any) -> bool:
        leaves = (v for v in ancestors([variable], blockers=self.free) if v.owner is None)
        return any(size != 1 for leaf in leaves for size in getattr(leaf.type, "shape", ()))

    def linear_reach(self, rv: Any) -> tuple[set, set]:
        """Return the variables that are linear in `rv`, and the free variables that multiply it."""
        reach, multipliers, waiting = {rv}, set(), [rv]
        while waiting:
            variable = waiting.pop()
            for client in self.clients[variable]:
                at = _positions(client) if client in self.free else None
                is_location = at and at[0] and client.owner.inputs[at[0]] is variable
                if op_name(client) in PRODUCTS:
                    multipliers |= self.parents([v for v in client.owner.inputs if v not in reach])
                if client not in reach and (is_location or op_name(client) in _LINEAR):
                    reach.add(client)
                    waiting.append(client)
        return reach, multipliers - {rv}


def find_hierarchy(
    model: pm.Model, sizes: Mapping[Any, int], named: Sequence[Any] | None
) -> Hierarchy:
    """Sort the free variables in `sizes` into roles. `named` effects are taken as they are."""
    if named is not None:
        effects = sorted(named, key=lambda rv: -sizes[rv])
        return Hierarchy(effects, [], [rv for rv in effects if _can_standardise(model, rv)])
    flow = _Flow(model)
    signed = {rv for rv in sizes if model.rvs_to_transforms[rv] is None or is_zero_sum(rv)}
    reach = {rv: flow.linear_reach(rv) for rv in sizes}
    found, scales = [], set()
    # Of two variables that multiply each other, the larger is the effect.
    for rv in sorted((rv for rv in sizes if sizes[rv] > 1), key=lambda rv: -sizes[rv]):
        is_field = rv in signed and _positions(rv) is None and _is_gaussian(rv)
        is_standard = is_field or (rv in signed and _is_centred_on_zero(rv, flow))
        is_many = sizes[rv] > _MANY_EFFECTS and (
            is_field or any(op_name(v) in ("AdvancedSubtensor", "Index") for v in reach[rv][0])
        )
        if flow.scale_parents(rv) or (is_standard and reach[rv][1] and rv not in scales) or is_many:
            found.append(rv)
            if rv not in scales:
                scales |= reach[rv][1] | (flow.scale_parents(rv) if _positions(rv) else set())
    effects = [rv for rv in found if rv not in scales]
    predictors = set().union(*(reach[rv][0] for rv in effects))
    others = signed - scales - set(effects)
    coefficients = [rv for rv in sizes if rv in others and reach[rv][0] & predictors]
    outer = [rv for rv in sizes if rv not in effects + coefficients]
    only_scales = all(rv not in signed and flow.is_scale(rv, predictors) for rv in outer)
    if any(map(is_improper, effects)):
        # Such a field's level trades against an intercept, and only a penalty on its sum holds the
        # two apart. In one block they would leave the sparse part of the curvature nearly singular.
        coefficients = [rv for rv in coefficients if not flow.is_intercept(rv, sizes[rv])]
    standardised = [rv for rv in found if _can_standardise(model, rv)]
    return Hierarchy(effects, coefficients, standardised, only_scales)


def shapes_predictor(model: pm.Model, others: Sequence[Any], coefficients: Sequence[Any]) -> bool:
    """Tell whether any of the other variables enters a predictor that the coefficients are in."""
    flow = _Flow(model)
    reach = set().union(*(flow.linear_reach(rv)[0] for rv in coefficients))
    joins = (v for v in reach if op_name(v) in PRODUCTS | {"Add", "Sub"})
    joined = [other for v in joins for other in v.owner.inputs if other not in reach]
    return not flow.parents(joined).isdisjoint(others)


def _is_gaussian(rv: Any) -> bool:
    """Tell whether a variable's log density is quadratic, as a random walk's or a CAR's is."""
    if hasattr(rv.type, "dims") or not getattr(rv.owner.op, "ndim_supp", 0):
        return False
    value = rv.type()
    with warnings.catch_warnings(action="ignore"):  # that its parents are random
        term = pm.logp(rv, value)
    return form_of([term], [value], lambda v: getattr(v, "data", None)).degree == 2


def _is_centred_on_zero(rv: Any, flow: _Flow) -> bool:
    """Tell the standard part of a non-centred effect from a coefficient with a prior mean."""
    at = _positions(rv)
    if at is None or at[0] is None:
        return at is not None
    location = rv.owner.inputs[at[0]]
    return not flow.parents([location]) and not evaluate(as_tensors([location]), {})[0].any()


def is_zero_sum(rv: Any) -> bool:
    """Tell whether a variable is a `pm.ZeroSumNormal`."""
    return isinstance(family(rv), ZeroSumNormalRV)


def parameters_of(rv: Any) -> list[Any]:
    """Return a distribution's parameters as tensors that broadcast against its draws."""
    op = family(rv)
    count = 2 if is_zero_sum(rv) else len(op.ndims_params)
    parameters = rv.owner.inputs[-count:][: 1 if is_zero_sum(rv) else None]
    if op is rv.owner.op:
        return parameters
    aligned = []
    for parameter in parameters:
        own = [dim for dim in parameter.type.dims if dim not in rv.type.dims]
        missing = [dim for dim in rv.type.dims if dim not in parameter.type.dims]
        parameter = parameter.expand_dims(missing) if missing else parameter
        aligned.append(parameter.transpose(*rv.type.dims, *own).values)
    return aligned


def from_standard(
    rv: Any, standard: Any, parameters: list[Any], zero_sum_axes: Sequence[int]
) -> tuple[Any, Any]:
    """Return the value of `rv` given its standard variable, and the log density of the latter."""
    op = family(rv)
    density = -0.5 * (standard * standard + np.log(2 * np.pi))
    if not isinstance(op, random.MvNormalRV):
        # The distribution's own checks of its parameters, which must all be positive.
        is_t = isinstance(op, random.StudentTRV)
        valid = pt.all(parameters[-1] > 0) & pt.all(parameters[0 if is_t else -1] > 0)
        checked = pt.switch(valid, 0.0, -np.inf)
    if is_zero_sum(rv):
        for axis in zero_sum_axes:
            standard = _zero_sum(standard, axis)
        return parameters[0] * standard, density.sum() + checked
    location, scale = parameters[-2:]
    if isinstance(op, random.MvNormalRV):
        root = pt.linalg.cholesky(scale)
        # The root is NaN where the covariance is not positive definite.
        return location + pt.matmul(root, standard[..., None])[
            ..., 0
        ], density.sum() + 0 * root.sum()
    if isinstance(op, random.StudentTRV):
        nu = parameters[0].astype("float64")
        density = pt.gammaln((nu + 1) / 2) - pt.gammaln(nu / 2) - 0.5 * pt.log(np.pi * nu)
        density -= (nu + 1) / 2 * pt.log1p(standard * standard / nu)
    value = location + scale * standard
    return pt.exp(value) if isinstance(op, random.LogNormalRV) else value, density.sum() + checked


def _zero_sum(standard: Any, axis: int) -> Any:
    """Map n - 1 standard normals along an axis to n that sum to zero.

    Any orthonormal basis will do. In this one, of contrasts between the halves of ever shorter
    runs, a level depends on log2(n) variables instead of all, which keeps the curvature sparse.
    """
    size = standard.type.shape[axis] + 1
    depth = max(1, (size - 1).bit_length())
    index, weight = np.zeros((size, depth), "int64"), np.zeros((size, depth))
    runs = [(0, size, 0)]
    for number, (start, stop, level) in enumerate(runs):
        middle = (start + stop) // 2
        left, right = middle - start, stop - middle
        index[start:stop, level] = number
        weight[start:middle, level] = np.sqrt(right / (left * (left + right)))
        weight[middle:stop, level] = -np.sqrt(left / (right * (left + right)))
        runs += [(a, b, level + 1) for a, b in ((start, middle), (middle, stop)) if b - a > 1]
    levels = (pt.moveaxis(standard, axis, -1)[..., index] * weight).sum(-1)
    return pt.moveaxis(levels, -1, axis)
