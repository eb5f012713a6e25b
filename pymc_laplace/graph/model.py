"""A model's log density as a frozen graph of flat-able inputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pymc.util import get_transformed_name
from pytensor.graph.traversal import ancestors
from pytensor.xtensor.basic import xtensor_from_tensor

from pymc_laplace.compat import building_graphs
from pymc_laplace.errors import LaplaceError
from pymc_laplace.graph import roles
from pymc_laplace.graph.conjugate import find_conjugates
from pymc_laplace.graph.leaves import find_leaves
from pymc_laplace.graph.rewrites import freeze, rebuild, stabilise
from pymc_laplace.graph.start import as_tensors, check_model, starting_values
from pymc_laplace.graph.terms import direct_terms, is_random


@dataclass(frozen=True, eq=False)
class Block:
    """A free variable's place in the flat vector."""

    rv: Any
    name: str  # with the transform's suffix
    input: Any
    start: np.ndarray
    at: slice


class ModelGraph:
    """The terms of a model's log density, with its data as it is now.

    Parameters
    ----------
    model
        The model.
    rng
        For starting values that are drawn from the prior.
    transformed
        Whether variables are on their unconstrained space, Jacobian included.
    initvals
        Starting values by name.
    latent
        The names of the effects to integrate out, or None to find them.
    """

    @building_graphs()
    def __init__(
        self,
        model: pm.Model,
        rng: np.random.Generator,
        transformed: bool = True,
        initvals: Mapping[Any, Any] | None = None,
        latent: Sequence[str] | None = (),
    ) -> None:
        check_model(model)
        self.model = model
        self.leaves = find_leaves(model)
        self._has_dims = any(hasattr(v.type, "dims") for v in ancestors(_all_variables(model)))
        rvs = [rv for rv in model.free_RVs if rv not in self.leaves]
        self.transforms = {rv: model.rvs_to_transforms[rv] for rv in rvs}
        if not transformed:
            self.transforms = dict.fromkeys(rvs)
        start = starting_values(model, rvs, self.transforms, initvals, rng)
        conjugates = find_conjugates(model, start) if latent is None and not self._has_dims else {}
        self.leaves, rvs = (
            self.leaves + list(conjugates),
            [rv for rv in rvs if rv not in conjugates],
        )
        start = {rv: start[rv] for rv in rvs}
        sizes = {rv: value.size for rv, value in start.items()}
        self.hierarchy = roles.find_hierarchy(model, sizes, _named(rvs, latent))
        zero_sum_axes = {rv: _zero_sum_axes(model, rv) for rv in self.hierarchy.standardised}
        for rv, axes in zero_sum_axes.items():
            shape = np.array(start[rv].shape, dtype=int)
            shape[list(axes)] -= self.transforms[rv] is None
            start[rv], self.transforms[rv] = np.zeros(shape), None

        inner = self.hierarchy.effects + self.hierarchy.coefficients
        self.blocks: list[Block] = []
        self.size = 0
        for rv in inner + [rv for rv in rvs if rv not in inner]:
            transform = self.transforms[rv]
            name = get_transformed_name(rv.name, transform) if transform else rv.name
            at = slice(self.size, self.size + start[rv].size)
            placeholder = pt.TensorType("float64", start[rv].shape)(name)
            self.blocks.append(Block(rv, name, placeholder, start[rv], at))
            self.size = at.stop
        self.inputs = [block.input for block in self.blocks]
        self.start = np.concatenate([block.start.ravel() for block in self.blocks])

        self.data: dict[Any, Any] = {}
        self._values = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        self._stand_ins: dict[Any, Any] = {}
        self._frozen = {variable: variable for variable in self.inputs}
        if not self._has_dims:
            observed = freeze(list(self._values.values()), self._frozen, self.data)
            self._frozen |= dict(zip(self._values, observed, strict=True))
        densities = {}
        for rv in rvs:
            value = next(block.input for block in self.blocks if block.rv is rv)
            if rv in zero_sum_axes:
                parameters = self.express(roles.parameters_of(rv))
                value, densities[rv] = roles.from_standard(rv, value, parameters, zero_sum_axes[rv])
                (value,) = freeze([value], self._frozen, self.data)
                self._frozen[value] = value
            self.bind(rv, value)
        for rv, (counts, *graphs) in conjugates.items():
            densities[counts], self._frozen[rv] = self.express(graphs)
        self.priors, self.likelihoods = self._terms(rvs, densities)

    def bind(self, rv: Any, value: Any) -> None:
        """Let a tensor stand for a random variable's transformed value."""
        transform = self.transforms.get(rv)
        model_value = self.model.rvs_to_values[rv] if transform else rv
        self._values[rv] = stand_in = model_value.type(name=rv.name)
        value, dims = value.astype(stand_in.type.dtype), getattr(stand_in.type, "dims", None)
        self._stand_ins[stand_in] = value if dims is None else xtensor_from_tensor(value, dims)
        if not self._has_dims:
            natural = transform.backward(stand_in, *rv.owner.inputs) if transform else stand_in
            (self._frozen[rv],) = self._freeze([natural.astype(rv.type.dtype)])

    @building_graphs()
    def express(self, variables: Sequence[Any]) -> list[Any]:
        """Write model variables in terms of the inputs."""
        if self._has_dims:
            variables = replace_rvs_by_values(
                list(variables), rvs_to_values=self._values, rvs_to_transforms=self.transforms
            )
        return self._freeze(variables)

    def _freeze(self, graphs: Sequence[Any]) -> list[Any]:
        if self._has_dims:
            graphs = as_tensors(rebuild(graphs, dict(self._stand_ins)))
        else:
            self._frozen |= self._stand_ins
        return freeze(graphs, self._frozen, self.data)

    def _terms(self, rvs: list[Any], densities: dict) -> tuple[dict[str, Any], dict[str, Any]]:
        model = self.model
        derived = [rv for rv in rvs + model.observed_RVs if rv not in densities]
        terms = self._direct_terms(derived) or self._freeze(
            transformed_conditional_logp(
                derived, rvs_to_values=self._values, rvs_to_transforms=self.transforms
            )
        )
        terms = [*terms, *self.express(model.potentials), *densities.values()]
        names = [v.name for v in [*derived, *model.potentials, *densities]]
        by_name = dict(zip(names, stabilise(terms, self.inputs), strict=True))
        if random := [name for name, term in by_name.items() if is_random(term)]:
            raise LaplaceError(
                f"{', '.join(random)} depends on a random variable that is not in the model, so "
                "its density changes at every evaluation. Give that variable a name."
            )
        return {rv.name: by_name.pop(rv.name) for rv in rvs}, by_name

    def _direct_terms(self, rvs: list[Any]) -> list[Any] | None:
        terms = (
            None if self._has_dims else direct_terms(self.model, rvs, self._values, self.transforms)
        )
        terms = terms and self._freeze(terms)
        return None if not terms or any(map(is_random, terms)) else terms

    def split(self, points: np.ndarray) -> list[np.ndarray]:
        """Turn flat points, one per column, into the inputs of a program."""
        count = points.shape[1]
        return [points[b.at].reshape(*b.start.shape, count) for b in self.blocks]

    def examples(self) -> dict[Any, np.ndarray]:
        """Return inputs to trace a program with."""
        points = np.repeat(self.start[:, None], 2, axis=1)
        return dict(zip(self.inputs, self.split(points), strict=True))

    def extent(self, rvs: Iterable[Any]) -> int:
        """Count the entries of the flat vector that belong to these variables."""
        chosen = set(rvs)
        return sum(block.start.size for block in self.blocks if block.rv in chosen)


def _all_variables(model: pm.Model) -> list[Any]:
    return model.basic_RVs + model.potentials + model.deterministics


def _named(rvs: list[Any], latent: Sequence[str] | None) -> list[Any] | None:
    if latent is None:
        return None
    by_name = {rv.name: rv for rv in rvs}
    if unknown := [name for name in latent if name not in by_name]:
        raise ValueError(f"latent has {unknown}, but the free variables are {list(by_name)}.")
    if set(latent) == set(by_name):
        raise LaplaceError("latent names every free variable. Leave the hyperparameters out of it.")
    return [by_name[name] for name in dict.fromkeys(latent)]


def _zero_sum_axes(model: pm.Model, rv: Any) -> tuple[int, ...]:
    transform = model.rvs_to_transforms[rv]
    if getattr(transform, "name", None) != "zerosum":
        return ()
    if hasattr(rv.type, "dims"):
        return tuple(rv.type.dims.index(dim) for dim in transform.dims)
    return transform.zerosum_axes
