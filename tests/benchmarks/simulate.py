"""Simulated data sets."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import fft, signal, sparse, special

NEIGHBOUR_CORRELATION = 0.7


def coefficients(columns, classes=2):
    """Return slopes that give the linear predictor an sd of about 1.5, whatever its width."""
    return np.random.default_rng(0).normal(0, 1.5 / np.sqrt(columns), (columns, classes - 1))


def outcomes(rng, eta, link="logit"):
    """Draw classes, given the scores of all but the first."""
    if link == "probit":
        return (eta[:, 0] > rng.standard_normal(len(eta))).astype(int)
    scores = np.column_stack([np.zeros(len(eta)), eta])
    return (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)


def dense(rows, columns, link="logit", classes=2, seed=1):
    rng = np.random.default_rng(seed)
    X, innovation = rng.standard_normal((rows, columns)), np.sqrt(1 - NEIGHBOUR_CORRELATION**2)
    X[:, 0] /= innovation
    # An AR(1) along each row, in place so that X is held once.
    for block in np.array_split(X, 1 + rows // 10_000):
        block[:] = signal.lfilter([innovation], [1, -NEIGHBOUR_CORRELATION], block)
    return X, outcomes(rng, X @ coefficients(columns, classes), link)


def one_percent_filled(rows, columns):
    rng = np.random.default_rng(1)
    X = sparse.random_array(
        (rows, columns), density=0.01, format="csr", rng=rng, data_sampler=rng.standard_normal
    )
    return sparse.csr_matrix(X), outcomes(rng, X @ coefficients(columns) * 10)


def grouped(groups, rows):
    X, _ = dense(rows, 4)
    rng = np.random.default_rng(2)
    group = rng.integers(groups, size=rows)
    return X, outcomes(rng, X @ coefficients(4) + rng.normal(0, 0.8, (groups, 1))[group]), group


@dataclass(frozen=True)
class AreaMap:
    first: np.ndarray  # with `second`, each pair of neighbours
    second: np.ndarray
    scale: float  # the geometric mean of the ICAR's variances
    poverty: np.ndarray
    expected: np.ndarray
    cases: np.ndarray


def area_map(height, width):
    """Return counts from a BYM2 on a lattice, whose Laplacian has cosines for eigenvectors."""
    rng, index = np.random.default_rng(4), np.arange(height * width).reshape(height, width)
    down, across = (fft.idct(np.eye(n), norm="ortho", axis=0) for n in index.shape)
    roots = np.add.outer(*(2 - 2 * np.cos(np.pi * np.arange(n) / n) for n in index.shape))
    roots[0, 0] = np.inf
    scale = np.exp(np.log(down**2 @ (1 / roots) @ across.T**2).mean())
    smooth = down @ (rng.normal(size=index.shape) / np.sqrt(roots * scale)) @ across.T
    poverty, local = rng.normal(size=(2, index.size))
    expected = rng.gamma(3, 4, index.size)
    risk = np.exp(0.2 * poverty + 0.5 * (np.sqrt(0.7) * smooth.ravel() + np.sqrt(0.3) * local))
    first = np.r_[index[:-1].ravel(), index[:, :-1].ravel()]
    second = np.r_[index[1:].ravel(), index[:, 1:].ravel()]
    return AreaMap(first, second, scale, poverty, expected, rng.poisson(expected * risk))


def loans(rows):
    """Return raw, correlated columns, with a rare binary outcome and one of three classes."""
    rng = np.random.default_rng(3)
    wealth, age, noise = rng.standard_normal((3, rows))
    income = 40_000 * np.exp(0.5 * wealth + 0.2 * age)
    frame = pd.DataFrame(
        {
            "income": income,
            "debt": income * np.exp(1 + 0.2 * noise),
            "age": np.round(45 + 9 * age),
            "born": np.round(1975 - 9 * age + rng.normal(0, 2, rows)),
            "rate": 0.004 * np.exp(0.3 * rng.standard_normal(rows) - 0.2 * wealth),
            "region": rng.choice(
                ["north", "south", "west", "isles"], rows, p=[0.5, 0.3, 0.17, 0.03]
            ),
        }
    )
    risk = 0.8 * noise - 0.6 * wealth + 0.5 * (frame["region"] == "south").to_numpy()
    default = rng.random(rows) < special.expit(risk - 4)
    grade = outcomes(rng, np.column_stack([risk - 1, 1.5 * risk + age - 3.5]))
    return frame, default.astype(int), grade
