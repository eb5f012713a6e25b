"""Class scores of encoded rows under every posterior draw, in NumPy.

Every builder's scores are linear in some features of a row, so a block of rows under all the draws
is one matrix product.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from pymc_laplace.data.blocks import row_blocks
from pymc_laplace.data.columns import as_coordinate, examples, refuse_lookalikes, to_codes
from pymc_laplace.data.containers import Matrix
from pymc_laplace.data.table import Table
from pymc_laplace.models.blueprint import Blueprint, Grouping
from pymc_laplace.models.design import encode_numbers

# Rows are encoded in batches of this many numbers, and scored in blocks that stay in cache.
BATCH_SIZE = 2**22
_BLOCK_SIZE = 2**17


@dataclass(frozen=True)
class GroupDraws:
    """One factor's effects on the scores."""

    grouping: Grouping
    effects: np.ndarray  # (level, contrast, sample)
    sd: np.ndarray  # (sample,)
    seed: int

    def locate(self, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's level, -1 if unseen, and for those a hash of the label."""
        what = f"Group {self.grouping.name!r}"
        codes = to_codes(column, self.grouping.levels, what)
        hashes = np.zeros(len(codes), dtype=np.uint64)
        if len(unseen := column[codes < 0]):
            refuse_lookalikes(unseen.unique(), self.grouping.levels, what)
            hashes[codes < 0] = pd.util.hash_array(unseen.astype(str).to_numpy(dtype=object))
        return codes, hashes

    def take(self, codes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
        """Return the rows' effects; an unseen level draws the same new one wherever it occurs."""
        effects = self.effects[codes]
        for label in np.unique(hashes[codes < 0]):
            rng = np.random.default_rng([self.seed, int(label)])
            by_class = rng.standard_normal((effects.shape[1] + 1, len(self.sd)))
            new = (by_class[1:] - by_class[:1]) * (self.sd / np.sqrt(2))
            effects[(codes < 0) & (hashes == label)] = new
        return effects


@dataclass(frozen=True)
class Scores:
    """The posterior draws of the map from an encoded row to its classes' scores.

    A contrast is a class other than the baseline, whose own score is zero.
    """

    constant: np.ndarray  # (contrast, sample)
    slopes: np.ndarray  # (feature, contrast * sample)
    groups: tuple[GroupDraws, ...] = ()
    # Generative models only: columns are standardised, and these pairs' products are features too.
    standardise: tuple[np.ndarray, np.ndarray] | None = None
    pairs: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, X: Matrix) -> np.ndarray:
        """Return scores of shape (row, contrast, sample), before group effects and offsets."""
        if self.standardise is not None:
            X = (X - self.standardise[0]) / self.standardise[1]
        if self.pairs is not None:
            X = np.hstack([X, X[:, self.pairs[0]] * X[:, self.pairs[1]]])
        scores = (X @ self.slopes).reshape(X.shape[0], *self.constant.shape)
        scores += self.constant
        return scores

    def blocks(self, rows: int) -> list[slice]:
        """Split rows into blocks to score at once."""
        return row_blocks(rows, max(_BLOCK_SIZE // self.constant.size, 16))

    def shifts(self, table: Table) -> Callable[[slice], list[np.ndarray]]:
        """Return a map from a block of the table to what its groups and offset add to scores."""
        offset = encode_numbers(table).get("offset")
        located = [(g, *g.locate(table.groups[g.grouping.name])) for g in self.groups]

        def of_block(rows: slice) -> list[np.ndarray]:
            effects = [group.take(codes[rows], hashes[rows]) for group, codes, hashes in located]
            return effects if offset is None else [*effects, offset[rows, None, None]]

        return of_block


def read_scores(posterior: xr.Dataset, blueprint: Blueprint, rng: np.random.Generator) -> Scores:
    """Arrange the draws for prediction, checking that they belong to this model."""
    if blueprint.link == "generative":
        return _generative_scores(posterior, blueprint)
    outcomes = as_coordinate(blueprint.outcomes)
    by_class = {"class": outcomes[1:]} if blueprint.link == "softmax" else {}
    beta = _draws(posterior, "beta", {"feature": blueprint.features, **by_class})
    beta = beta.reshape(len(beta), len(outcomes) - 1, -1)
    groups = []
    for grouping in blueprint.groups:
        coords = {grouping.dim: as_coordinate(grouping.levels)}
        name = f"{grouping.dim}_effect"
        if blueprint.link == "softmax":
            effects = _draws(posterior, name, {**coords, "outcome": outcomes})
            effects = effects[:, 1:] - effects[:, :1]
        else:
            effects = _draws(posterior, name, coords)[:, None]
        sd = _draws(posterior, f"{grouping.dim}_sd", {})
        groups.append(GroupDraws(grouping, effects, sd, int(rng.integers(2**63))))
    constant = beta[0] if blueprint.intercept else np.zeros_like(beta[0])
    slopes = beta[int(blueprint.intercept) :].reshape(-1, constant.size)
    return Scores(constant, slopes, tuple(groups))


def rarer_probability(scores: np.ndarray, probit: bool) -> tuple[np.ndarray, np.ndarray]:
    """Overwrite binary scores (row, sample) with the probability of each row's less likely class.

    Also flag the rows in which that is the baseline. The other class's probability is one less
    this with no loss of digits; the reverse would round a small probability to zero.
    """
    is_baseline = scores[:, 0] > 0
    if probit:
        scores *= np.where(is_baseline, -1.0, 1.0)[:, None]
        return special.ndtr(scores, out=scores), is_baseline
    scores *= np.where(is_baseline, 1.0, -1.0)[:, None]
    # Several times faster than scipy's expit; overflow gives the right limit.
    with np.errstate(over="ignore"):
        np.exp(scores, out=scores)
    scores += 1
    return np.reciprocal(scores, out=scores), is_baseline


def softmax_probabilities(scores: np.ndarray) -> np.ndarray:
    """Turn scores (row, contrast, sample) into probabilities (row, outcome, sample)."""
    rows, contrasts, samples = scores.shape
    largest = scores.max(axis=1, initial=0)
    probabilities = np.empty((rows, contrasts + 1, samples))
    np.negative(largest, out=probabilities[:, 0])
    np.subtract(scores, largest[:, None], out=probabilities[:, 1:])
    np.exp(probabilities, out=probabilities)
    probabilities *= np.reciprocal(probabilities.sum(axis=1, keepdims=True))
    return probabilities


def _generative_scores(posterior: xr.Dataset, blueprint: Blueprint) -> Scores:
    """Expand log share + log N(x; mu, covariance) in x and its products."""
    features, classes = blueprint.features, {"class": as_coordinate(blueprint.classes)}
    # Each as (sample, class, ...), for NumPy's batched linear algebra.
    shares = _draws(posterior, "shares", classes).T
    mu = np.moveaxis(_draws(posterior, "mu", {**classes, "feature": features}), -1, 0)
    pairs: tuple[np.ndarray, np.ndarray] | None
    if blueprint.covariance == "diagonal":
        sigma = np.moveaxis(_draws(posterior, "sigma", {**classes, "feature": features}), -1, 0)
        centre, scale = mu.mean(axis=(0, 1)), sigma.mean(axis=(0, 1))
        mu, precision = (mu - centre) / scale, (scale / sigma) ** 2
        linear, log_det = precision * mu, np.log(precision).sum(axis=-1)
        pairs = (np.arange(len(features)),) * 2
        quadratic = -precision / 2
    else:
        coords = {"feature": features, "other_feature": features}
        if blueprint.covariance == "full":
            covariance = _draws(posterior, "covariance", classes | coords)
        else:
            covariance = _draws(posterior, "covariance", coords)[None]
        covariance = np.moveaxis(covariance, -1, 0)
        centre = mu.mean(axis=(0, 1))
        scale = np.sqrt(covariance.mean(axis=(0, 1)).diagonal())
        mu, precision = (mu - centre) / scale, np.linalg.inv(covariance / np.outer(scale, scale))
        linear, log_det = (precision @ mu[..., None])[..., 0], np.linalg.slogdet(precision)[1]
        first, second = np.triu_indices(len(features))
        # A shared covariance gives every class the same quadratic term.
        pairs = (first, second) if blueprint.covariance == "full" else None
        quadratic = precision[..., first, second] * np.where(first == second, -0.5, -1)
    constant = (np.log(shares) + (log_det - (linear * mu).sum(axis=-1)) / 2).T
    slopes = (linear if pairs is None else np.concatenate([linear, quadratic], axis=-1)).T
    contrasts = (slopes[:, 1:] - slopes[:, :1]).reshape(len(slopes), -1)
    return Scores(constant[1:] - constant[:1], contrasts, (), (centre, scale), pairs)


def _draws(posterior: xr.Dataset, name: str, coords: dict) -> np.ndarray:
    """Return a variable with dimensions in the order of `coords`, then all its samples."""
    if name not in posterior:
        raise ValueError(
            f"The posterior has no variable {name!r}. Pass a fit of this model, and do not leave "
            "it out with var_names=."
        )
    variable = posterior[name]
    for dim, expected in coords.items():
        found = variable[dim].values.tolist() if dim in variable.dims else []
        # As text, since samplers and netCDF may change a label's type.
        if [str(label) for label in found] != [str(label) for label in expected]:
            raise ValueError(
                f"The fit is not of this model: its {name!r} has {dim} {examples(found) or 'none'},"
                f" where the model has {examples(expected)}."
            )
    values = variable.transpose(*coords, "chain", "draw").to_numpy()
    return np.ascontiguousarray(values, dtype=np.float64).reshape(*values.shape[:-2], -1)
