"""Centre the factors of interactions and powers, for a prior that ignores the columns' origins.

Standardising `year:treated` as a column of its own would give it the spread of the years' distance
from zero, and the prior would erase its coefficient. Here it is `(year - mean) (treated - mean)`,
which is a combination of the model's features wherever the lower-order terms are present.
"""

import re
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import sparse

from pymc_laplace.data.encoding import Encoding

# The sorted factors of a product; the constant has none.
type Monomial = tuple[str, ...]


@dataclass(frozen=True)
class Centring:
    """`forward @ beta` are the coefficients of the centred features; `backward` is the inverse."""

    forward: np.ndarray
    backward: np.ndarray
    spread: np.ndarray


def centre_features(
    encoding: Encoding,
    features: list[str],
    anchor: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    spread: np.ndarray,
) -> Centring | None:
    """Return the centring, or None if subtracting each feature's mean is all that can be done.

    `anchor` flags the constant feature, if there is one.
    """
    if encoding.formula_spec is None and encoding.full_rank is None:
        return None
    factors = encoding.categorical_factors
    indicators = {f"{name}[{level}]" for name, levels in factors.items() for level in levels}
    known, columns = {*features, *indicators, *encoding.columns}, set(encoding.columns)
    monomials = [
        () if is_constant else _factorise(name, known, columns)
        for name, is_constant in zip(features, anchor, strict=True)
    ]
    basis = _Basis({monomial: j for j, monomial in enumerate(monomials)}, factors)
    if basis.express(()) is None or (anchor.any() and max(map(len, monomials)) < 2):
        return None

    def summarise(factor: str) -> tuple[float, float] | None:
        """Return a factor's centre and spread; a full set of indicators stays as it is."""
        if factor in indicators:
            return 0.0, 1.0
        if (found := basis.express((factor,))) is None:
            return None
        parts = list(found)
        if len(parts) == 1:
            return mean[parts[0]], spread[parts[0]]
        # A column that is there only level by level, as in `group / x`.
        total = mean[parts].sum()
        squares = np.sum(variance[parts] + mean[parts] ** 2)
        return total, np.sqrt(squares - total**2) if squares > total**2 * (1 + 1e-14) else 0.5

    summaries = {factor: summarise(factor) for monomial in monomials for factor in monomial}
    lower, spreads = sparse.lil_array((len(features),) * 2), spread.copy()
    for j, monomial in enumerate(monomials):
        found = [summary for factor in monomial if (summary := summaries[factor])]
        centres = [centre for centre, _ in found]
        terms = basis.lower_terms(monomial, centres) if len(found) == len(monomial) else None
        if terms is None:
            # Without its lower-order terms, a product's origin is part of the model.
            terms = basis.lower_terms((features[j],), [mean[j]])
        else:
            spreads[j] = np.prod([size for _, size in found])
        for position, weight in terms or []:
            lower[position, j] += weight
    # Features depend only on lower-order ones, so the series for the inverse ends.
    forward, power = np.eye(len(features)), -lower.toarray()
    for _ in features:
        if not power.any():
            break
        forward, power = forward + power, -(lower @ power)
    return Centring(forward, np.eye(len(features)) + lower.toarray(), spreads)


@dataclass(frozen=True)
class _Basis:
    """The features' positions, and the levels of the categorical factors."""

    positions: dict[Monomial, int]
    factors: dict[str, list]

    def express(self, monomial: Monomial) -> dict[int, int] | None:
        """Return a product as weights on the features, if they span it."""
        if (position := self._find(*monomial)) is not None:
            return {position: 1}
        for name, levels in self.factors.items():
            indicators = [f"{name}[{level}]" for level in levels]
            parts = [self._find(*monomial, indicator) for indicator in indicators]
            if None not in parts:
                return {part: 1 for part in parts if part is not None}
            for indicator in set(indicators) & set(monomial):
                rest = [factor for factor in monomial if factor != indicator]
                dummies = [self._find(*rest, f"{name}[T.{level}]") for level in levels[1:]]
                whole, level = self.express(tuple(rest)), indicators.index(indicator)
                if None not in dummies and whole is not None:
                    present = [dummy for dummy in dummies if dummy is not None]
                    return {present[level - 1]: 1} if level else whole | dict.fromkeys(present, -1)
        return None

    def lower_terms(
        self, monomial: Monomial, centres: list[float]
    ) -> list[tuple[int, float]] | None:
        """Return what centring its factors adds to a product, as weights on the features."""
        terms: list[tuple[int, float]] = []
        for replaced in product([False, True], repeat=len(monomial)):
            weight = np.prod([-c for c, out in zip(centres, replaced, strict=True) if out])
            if not any(replaced) or weight == 0:
                continue
            rest = tuple(f for f, out in zip(monomial, replaced, strict=True) if not out)
            if (found := self.express(rest)) is None:
                return None
            terms += [(position, sign * weight) for position, sign in found.items()]
        return terms

    def _find(self, *factors: str) -> int | None:
        return self.positions.get(tuple(sorted(factors)))


def _factorise(name: str, known: set[str], columns: set[str]) -> Monomial:
    """Split a feature such as `a:b`, `I(a * b)` or `I(a ** 2)` into known factors, if it is one."""

    def split(text: str) -> Monomial | None:
        if text.strip("`") in columns:
            return (text.strip("`"),)
        for operator in re.finditer(r":| \* ", text):
            if (left := split(text[: operator.start()])) and (
                right := split(text[operator.end() :])
            ):
                return left + right
        if (match := re.fullmatch(r"I\((.+)\)", text)) and (inner := split(match[1])):
            return inner
        if (match := re.fullmatch(r"(.+) \*\* ([2-9])", text)) and (base := split(match[1])):
            return base * int(match[2])
        return (text,) if text in known else None

    return tuple(sorted(split(name) or (name,)))
