"""A model on real data for each kind of term and prior, and the same model's call in R."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import pandas as pd
import pymc as pm

import pymc_laplace as pml
from tests.benchmarks.tables import load


@dataclass(frozen=True)
class Study:
    builder: Callable
    formula: str
    rows: Callable[[], pd.DataFrame]
    options: Callable[[], dict] = dict
    #: R's package and function, and the arguments after the formula and the data.
    peer: tuple[str, ...] = field(default=())

    def build(self):
        return self.builder(self.formula, self.rows(), **self.options())


@cache
def contraception():
    rows = load("mlmRev::Contraception")
    return rows.assign(use=(rows["use"] == "Y").astype(int))


@cache
def housing():
    rows = load("MASS::housing")
    rows = rows.loc[rows.index.repeat(rows["Freq"])]
    return rows.assign(Sat=rows["Sat"].map({"Low": 1, "Medium": 2, "High": 3}))


@cache
def aggression():
    rows = load("lme4::VerbAgg").query("id <= 100")
    ranks = rows["resp"].map({"no": 1, "perhaps": 2, "yes": 3})
    return rows.assign(resp=ranks, r2=(rows["r2"] == "Y").astype(int))


@cache
def workers():
    rows = load("AER::SwissLabor")
    return rows.assign(participation=(rows["participation"] == "yes").astype(int))


def by_term():
    return {
        "prior": {"education": pm.StudentT.dist(3, sigma=0.1), "oldkids": pm.Normal.dist(0, 0.1)}
    }


LABOUR = "participation ~ income + age + I(age**2) + education + youngkids + oldkids + foreign"


@cache
def first_batch():
    earlier = pml.logistic_model(LABOUR, workers()[::2])
    return {"prior": pml.laplace_fit(earlier, random_seed=0, quiet=True)}


GLMER = "lme4", "glmer", "family = binomial"
logistic, ordinal = pml.logistic_model, pml.ordinal_model
STUDIES = {
    "ordinal": Study(ordinal, "Sat ~ Infl + Type + Cont", housing, peer=("ordinal", "clm")),
    "ordinal_probit": Study(
        ordinal,
        "Sat ~ Infl + Type + Cont",
        housing,
        lambda: {"link": "probit"},
        ("ordinal", "clm", "link = 'probit'"),
    ),
    "ordinal_groups": Study(
        ordinal, "resp ~ Anger + Gender + btype + (1 | id)", aggression, peer=("ordinal", "clmm")
    ),
    "counts": Study(
        logistic,
        "cbind(incidence, size - incidence) ~ period + (1 | herd)",
        lambda: load("lme4::cbpp"),
        peer=GLMER,
    ),
    "slopes": Study(
        logistic, "use ~ age + urban + livch + (1 + urban | district)", contraception, peer=GLMER
    ),
    "uncorrelated": Study(
        logistic, "use ~ age + urban + livch + (age || district)", contraception, peer=GLMER
    ),
    "nested": Study(
        logistic, "use ~ age + livch + (1 | district/urban)", contraception, peer=GLMER
    ),
    "crossed": Study(
        logistic, "r2 ~ Anger + btype + (1 | id) + (1 | item)", aggression, peer=GLMER
    ),
    "smooths": Study(
        logistic,
        "participation ~ s(age) + s(income) + youngkids + foreign",
        workers,
        peer=("mgcv", "gam", "family = binomial, method = 'REML'"),
    ),
    "by_term": Study(logistic, LABOUR, workers, by_term),
    "horseshoe": Study(
        logistic,
        "participation ~ (income + age + education + youngkids + oldkids + foreign)**2",
        workers,
        lambda: {"prior": "horseshoe"},
    ),
    "new_batch": Study(logistic, LABOUR, lambda: workers()[1::2], first_batch),
}
