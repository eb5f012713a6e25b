"""What a builder learnt from its data, kept on the model for prediction and plots."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

import pandas as pd
import pymc as pm

from pymc_laplace.data.encoding import Encoding
from pymc_laplace.data.table import Request

type Link = Literal["logit", "probit", "softmax", "generative"]
type Covariance = Literal["shared", "diagonal", "full"]

# The builders' own variables and dimensions, and those that results add.
_RESERVED = {"X", "y", "y_data", "z", "beta", "trials", "weights", "offset", "observation"}
_RESERVED |= {"feature", "column", "class", "outcome", "chain", "draw", "sample", "rows", "columns"}


@dataclass(frozen=True)
class Grouping:
    """One factor of varying intercepts."""

    name: str
    levels: pd.Index

    @property
    def dim(self) -> str:
        """Its dimension, and the stem of its variables' names; safe to save in netCDF."""
        stem = re.sub(r"\W+", "_", self.name).strip("_")
        return stem if stem and stem not in _RESERVED else f"group_{stem}"


@dataclass(frozen=True)
class Blueprint:
    """The labels, link and encoding of a built model."""

    link: Link
    classes: pd.Index  # the user's labels, in the order of `predict_proba`
    baseline: int  # its position in `classes`
    encoding: Encoding
    intercept: bool
    groups: tuple[Grouping, ...]
    has_offset: bool
    # The data as given, by reference: `training.X` is a frame, an array or a Dask collection.
    training: Request = field(repr=False)
    covariance: Covariance | None = None  # of a generative model

    @property
    def features(self) -> list[str]:
        """The labels of `beta`'s first dimension."""
        return ["Intercept"] * self.intercept + self.encoding.features

    @property
    def outcomes(self) -> pd.Index:
        """The classes in the order of the codes in "y": the baseline first."""
        others = [i for i in range(len(self.classes)) if i != self.baseline]
        return self.classes[[self.baseline, *others]]

    def without_data(self) -> "Blueprint":
        """Return a copy that is small enough to pickle."""
        return replace(self, training=self.training.without_values())

    def attach(self, model: pm.Model) -> pm.Model:
        """Keep this blueprint on the model that was built from it."""
        model.laplace_blueprint = self
        return model


def get_blueprint(model: pm.Model | None = None) -> Blueprint:
    """Return the blueprint of a built model, by default the one in context."""
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    if model is None:
        raise TypeError("There is no model in context. Pass model=, or call inside `with model:`.")
    if not hasattr(model, "laplace_blueprint"):
        raise TypeError(
            "This needs the very model that logistic_model, probit_model, softmax_model or "
            "generative_model returned. For any other, use pm.sample_posterior_predictive."
        )
    return model.laplace_blueprint
