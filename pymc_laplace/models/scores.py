"""Class scores of encoded rows under every posterior draw, in NumPy.

Every builder's scores are linear in some features of a row, so a block of rows under all the draws
is one matrix product.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from pymc_laplace.data.blocks import row_blocks
from pymc_laplace.data.columns import as_coordinate, refuse_lookalikes, to_codes
from pymc_laplace.data.containers import Matrix
from pymc_laplace.data.table import Table
from pymc_laplace.models import draws as read
from pymc_laplace.models.blueprint import Blueprint, Grouping
from pymc_laplace.models.design import encode_numbers

# Rows are encoded in batches of this many numbers, and scored in blocks that stay in cache.
BATCH_SIZE = 2**22
_BLOCK_SIZE = 2**17


@dataclass(frozen=True)
class GroupDraws:
    """One factor's effects on the scores."""

    grouping: Grouping
    effects: np.ndarray  # (level, contrast, term, sample)
    root: np.ndarray  # of the effects' covariance, as (sample, term, term)
    span: slice | None  # the encoded columns that they multiply, unless they are intercepts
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

    def scores(self, X: Matrix, codes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
        """Return what the rows' effects add; an unseen level draws the same in all its rows."""
        effects = self.effects[codes]
        _, contrasts, terms, samples = effects.shape
        for label in np.unique(hashes[codes < 0]):
            rng = np.random.default_rng([self.seed, int(label)])
            by_class = rng.standard_normal((contrasts + 1, terms, samples))
            standard = (by_class[1:] - by_class[:1]) / np.sqrt(2)
            effects[(codes < 0) & (hashes == label)] = np.einsum(
                "sij,cjs->cis", self.root, standard
            )
        if self.span is None:
            return effects[:, :, 0]
        return np.einsum("rt,rcts->rcs", X[:, self.span], effects)


@dataclass(frozen=True)
class Scores:
    """The posterior draws of the map from an encoded row to its classes' scores.

    A contrast is a class other than the baseline, whose own score is zero, or a cutpoint.
    """

    constant: np.ndarray  # (contrast, sample)
    slopes: np.ndarray  # (feature, contrast * sample)
    groups: tuple[GroupDraws, ...] = ()
    # Generative models only: columns are standardised, and these pairs' products are features too.
    standardise: tuple[np.ndarray, np.ndarray] | None = None
    pairs: tuple[np.ndarray, np.ndarray] | None = None

    def features(self, X: Matrix) -> Matrix:
        """Return the columns that the slopes multiply."""
        if self.standardise is not None:
            X = (X - self.standardise[0]) / self.standardise[1]
        if self.pairs is not None:
            X = np.hstack([X, X[:, self.pairs[0]] * X[:, self.pairs[1]]])
        return X if X.shape[1] == len(self.slopes) else X[:, : len(self.slopes)]

    def __call__(self, X: Matrix) -> np.ndarray:
        """Return scores of shape (row, contrast, sample), before group effects and offsets."""
        scores = (self.features(X) @ self.slopes).reshape(X.shape[0], *self.constant.shape)
        scores += self.constant
        return scores

    def blocks(self, rows: int) -> list[slice]:
        """Split rows into blocks to score at once."""
        return row_blocks(rows, max(_BLOCK_SIZE // self.constant.size, 16))

    def on(self, table: Table) -> Callable[[Matrix, slice | np.ndarray], np.ndarray]:
        """Return a map from the table's encoded matrix, and some rows, to their whole scores."""
        offset = encode_numbers(table).get("offset")
        located = [(g, *g.locate(table.groups[g.grouping.name])) for g in self.groups]

        def score(X: Matrix, rows: slice | np.ndarray) -> np.ndarray:
            scores = self(block := X[rows])
            for group, codes, hashes in located:
                scores += group.scores(block, codes[rows], hashes[rows])
            if offset is not None:
                scores += offset[rows, None, None]
            return scores

        return score


def read_scores(posterior: xr.Dataset, blueprint: Blueprint, rng: np.random.Generator) -> Scores:
    """Arrange the draws for prediction, checking that they belong to this model."""
    link, encoding = blueprint.link, blueprint.encoding
    if link.is_generative:
        return _generative_scores(posterior, blueprint)

    def contrasts(values: np.ndarray) -> np.ndarray:
        return values[:, 1:] - values[:, :1] if link.by_class else values[:, None]

    beta = read.read_beta(posterior, blueprint)
    beta = beta if link.by_class else beta[:, None]
    weights = [contrasts(read.read_weights(posterior, blueprint, s)) for s in encoding.smooths]
    slopes = np.concatenate([beta[int(blueprint.intercept) :], *weights])
    if link.is_ordinal:
        constant = -read.read_cutpoints(posterior, blueprint)
        slopes = np.repeat(slopes, len(constant), axis=1)
    else:
        constant = beta[0] if blueprint.intercept else np.zeros(beta.shape[1:])
    groups = tuple(
        GroupDraws(
            grouping,
            contrasts(read.read_effects(posterior, blueprint, grouping)),
            read.read_root(posterior, blueprint, grouping),
            encoding.span(varying) if (varying := blueprint.slopes_of(grouping)) else None,
            int(rng.integers(2**63)),
        )
        for grouping in blueprint.groups
    )
    return Scores(constant, slopes.reshape(-1, constant.size), groups)


def _generative_scores(posterior: xr.Dataset, blueprint: Blueprint) -> Scores:
    """Expand log share + log N(x; mu, covariance) in x and its products."""
    features, classes = blueprint.features, {"class": as_coordinate(blueprint.classes)}
    # Each as (sample, class, ...), for NumPy's batched linear algebra.
    shares = read.read_draws(posterior, "shares", classes).T
    mu = np.moveaxis(read.read_draws(posterior, "mu", {**classes, "feature": features}), -1, 0)
    pairs: tuple[np.ndarray, np.ndarray] | None
    if blueprint.covariance == "diagonal":
        sigma = np.moveaxis(
            read.read_draws(posterior, "sigma", {**classes, "feature": features}), -1, 0
        )
        centre, scale = mu.mean(axis=(0, 1)), sigma.mean(axis=(0, 1))
        mu, precision = (mu - centre) / scale, (scale / sigma) ** 2
        linear, log_det = precision * mu, np.log(precision).sum(axis=-1)
        pairs = (np.arange(len(features)),) * 2
        quadratic = -precision / 2
    else:
        coords = {"feature": features, "other_feature": features}
        if blueprint.covariance == "full":
            covariance = read.read_draws(posterior, "covariance", classes | coords)
        else:
            covariance = read.read_draws(posterior, "covariance", coords)[None]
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
