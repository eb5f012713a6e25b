"""What a builder learnt from its data, kept on the model for prediction and plots."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from types import MethodType
from typing import Literal

import pandas as pd
import pymc as pm

from pymc_laplace.data.encoding import Encoding, Slopes
from pymc_laplace.data.smooth import Smooth
from pymc_laplace.data.snapshot import Snapshot
from pymc_laplace.data.table import Request
from pymc_laplace.models.links import Link

type Covariance = Literal["shared", "diagonal", "full"]

# The builders' own variables and dimensions, and those that results add.
_RESERVED = {"X", "y", "y_data", "z", "beta", "trials", "weights", "offset", "observation"}
_RESERVED |= {"feature", "column", "class", "outcome", "chain", "draw", "sample", "rows", "columns"}
_RESERVED |= {"cutpoint", "cutpoints"}


def stem(name: str) -> str:
    """Turn a factor's or a term's name into the start of its variables' names, safe in netCDF."""
    text = re.sub(r"\W+", "_", name).strip("_")
    return text if text and text not in _RESERVED else f"group_{text}"


def smooth_stem(smooth: Smooth) -> str:
    """Name a smooth's dimension, with which its variables' names start: `s(age)` is "s_age"."""
    return stem(smooth.term)


@dataclass(frozen=True)
class Grouping:
    """One grouping factor."""

    name: str
    levels: pd.Index

    @property
    def dim(self) -> str:
        """Its dimension, and the stem of its variables' names."""
        return stem(self.name)


@dataclass(frozen=True)
class Blueprint:
    """The labels, link and encoding of a built model."""

    link: Link
    classes: pd.Index  # the user's labels, in the order of `predict_proba`
    baseline: int  # its position in `classes`
    encoding: Encoding
    intercept: bool  # whether `beta` starts with one
    groups: tuple[Grouping, ...]
    # Where a table has the row arguments. Those that were given as values are None.
    sources: Request
    terms: tuple[str, ...]  # as they were written, sorted
    covariance: Covariance | None = None  # of a generative model
    # The training rows, which only a model's own blueprint has.
    snapshot: Snapshot | None = field(default=None, repr=False)

    @property
    def features(self) -> list[str]:
        """The labels of `beta`'s first dimension."""
        return ["Intercept"] * self.intercept + self.encoding.features

    @property
    def outcomes(self) -> pd.Index:
        """The classes in the order of the codes in "y": the baseline first."""
        others = [i for i in range(len(self.classes)) if i != self.baseline]
        return self.classes[[self.baseline, *others]]

    @property
    def cutpoints(self) -> list[str]:
        """The labels of an ordinal model's cutpoints, such as "low|medium"."""
        return [f"{a}|{b}" for a, b in zip(self.classes[:-1], self.classes[1:], strict=True)]

    @property
    def has_offset(self) -> bool:
        """Whether a row's linear predictor has an offset."""
        return "offset" in self.sources.arguments

    @property
    def training(self) -> Request:
        """The data that the model was built with: `X` is a frame, an array or a Dask collection."""
        if self.snapshot is None:
            raise ValueError(
                "A result does not hold its training rows. Pass rows as X=, or pass model=."
            )
        return self.snapshot.rows(self.encoding)

    def slopes_of(self, grouping: Grouping) -> Slopes | None:
        """Return what varies by a factor, unless that is only the intercept."""
        return next((s for s in self.encoding.slopes if s.group == grouping.name), None)

    def without_data(self) -> "Blueprint":
        """Return a copy that is small enough to pickle."""
        return replace(self, snapshot=None)

    def without_groups(self, keep: Collection[str] = ()) -> "Blueprint":
        """Return the blueprint in which the effects of all factors but those kept are zero."""
        groups = tuple(group for group in self.groups if group.name in keep)
        sources = replace(
            self.sources, groups={g.name: self.sources.groups[g.name] for g in groups}
        )
        return replace(self, groups=groups, sources=sources, encoding=self.encoding.only(keep))

    def attach(self, model: pm.Model) -> pm.Model:
        """Keep this blueprint on the model that was built from it, and let that be pickled."""
        model.laplace_blueprint = self
        # PyMC prints through methods bound to instances, which `pickle` refuses.
        for owner in [model, *model.named_vars.values()]:
            for name, method in list(vars(owner).items()):
                if isinstance(method, MethodType):
                    setattr(owner, name, partial(method.__func__, method.__self__))
        return model


def find_blueprint(model: pm.Model | None) -> Blueprint | None:
    """Return the model's blueprint, if a builder made it."""
    return getattr(model, "laplace_blueprint", None)


def get_blueprint(model: pm.Model | None = None) -> Blueprint:
    """Return the blueprint of a built model, by default the one in context."""
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    if model is None:
        raise TypeError("There is no model in context. Pass model=, or call inside `with model:`.")
    if (blueprint := find_blueprint(model)) is None:
        raise TypeError(
            "This needs the very model that a builder such as logistic_model returned. For any "
            "other, use pm.sample_posterior_predictive."
        )
    return blueprint
