"""Features as products of columns and levels, and which other products they add up to."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations, product
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from pymc_laplace.data.encoding import Encoding
from pymc_laplace.data.terms import Part


class Atom(NamedTuple):
    """One column of a factor: a number, the indicator of a level, or a contrast between levels."""

    factor: str
    kind: Literal["number", "level", "contrast"]
    index: int  # type: ignore[assignment]


#: A product's sorted atoms; the constant has none.
type Monomial = tuple[Atom, ...]
#: A combination of the features, by their positions.
type Weights = dict[int, float]


@dataclass(frozen=True)
class Block:
    """The features that come from one product of factors."""

    positions: list[int]
    monomials: list[Monomial]
    parts: tuple[Part, ...] = ()


def find_blocks(encoding: Encoding, anchor: np.ndarray, start: int) -> list[Block]:
    """Return the blocks, or none for plain columns. `anchor` flags the constant feature."""
    if encoding.products is None:
        return []
    blocks = [Block([0], [()])] * start
    position = {expanded: start + i for i, expanded in enumerate(encoding.kept)}
    first = 0
    for term in encoding.products:
        found = [position[i] for i in range(first, first + len(term.names)) if i in position]
        first += len(term.names)
        if len(found) < len(term.names) or term.scale != 1 or anchor[found].any():
            blocks += [Block([i], [() if anchor[i] else (Atom("", "number", i),)]) for i in found]
        elif found:
            columns = product(*map(_atoms, reversed(term.parts)))
            monomials = [tuple(sorted(atom for atoms in c for atom in atoms)) for c in columns]
            blocks.append(Block(found, monomials, term.parts))
    return blocks


def _atoms(part: Part) -> list[Monomial]:
    text, kept = part.expression.text, [i for i in range(part.size) if i != part.reference]
    if part.contrasts is not None:
        return [(Atom(text, "contrast", i),) for i in range(part.width)]
    if part.levels is not None:
        return [(Atom(text, "level", i),) for i in kept]
    if part.size > 1:
        return [(Atom(text, "number", i),) for i in kept]
    return [tuple(Atom(factor, "number", 0) for factor in part.expression.factors)]


class Basis:
    """Writes products as combinations of the features."""

    def __init__(self, blocks: list[Block]) -> None:
        self._known: dict[Monomial, Weights] = {}
        self._contrasts: dict[str, np.ndarray] = {}
        self._sizes: dict[str, int] = {}
        for block in blocks:
            self._known |= {
                m: {i: 1} for m, i in zip(block.monomials, block.positions, strict=True)
            }
            for part in block.parts:
                self._sizes[part.expression.text] = part.size
                if part.contrasts is not None:
                    self._contrasts[part.expression.text] = part.contrasts
        # The indicators of all a factor's levels add up to one.
        for block in blocks:
            coded = [p for p in block.parts if p.levels is not None and p.contrasts is None]
            full = [part.expression.text for part in coded if not part.is_contrast]
            for summed in (s for n in range(len(full)) for s in combinations(full, n + 1)):
                sums: dict[Monomial, Weights] = defaultdict(dict)
                for monomial, position in zip(block.monomials, block.positions, strict=True):
                    sums[tuple(a for a in monomial if a.factor not in summed)][position] = 1
                self._known = dict(sums) | self._known

    def express(self, monomial: Monomial, fixed: frozenset[str] = frozenset()) -> Weights | None:
        """Return a product as weights on the features, if they span it."""
        if monomial in self._known:
            return self._known[monomial]
        for atom in (a for a in monomial if a.kind != "number" and a.factor not in fixed):
            rest = tuple(other for other in monomial if other != atom)
            terms = [(tuple(sorted(rest + new)), weight) for new, weight in self._recode(atom)]
            if (found := self._combine(terms, fixed | {atom.factor})) is not None:
                return found
        return None

    def lower_terms(
        self, monomials: list[Monomial], centres: list[dict[Atom, float]]
    ) -> list[Weights] | None:
        """Return what subtracting centres from their atoms adds to each product."""
        added = []
        for monomial, centre in zip(monomials, centres, strict=True):
            terms = []
            for replaced in product([False, True], repeat=len(monomial)):
                pairs = list(zip(monomial, replaced, strict=True))
                weight = prod(-centre.get(atom, 0) for atom, out in pairs if out)
                if any(replaced) and weight:
                    terms.append((tuple(atom for atom, out in pairs if not out), weight))
            if (found := self._combine(terms, frozenset())) is None:
                return None
            added.append(found)
        return added

    def _combine(self, terms: list[tuple[Monomial, float]], fixed: frozenset) -> Weights | None:
        total: Weights = defaultdict(float)
        for monomial, weight in terms:
            if (found := self.express(monomial, fixed)) is None:
                return None
            for position, share in found.items():
                total[position] += weight * share
        return dict(total)

    def _recode(self, atom: Atom) -> list[tuple[Monomial, float]]:
        """Write an indicator or a contrast in terms of the factor's other columns."""
        name, matrix = atom.factor, self._contrasts.get(atom.factor)
        if matrix is None:
            others = (i for i in range(self._sizes[name]) if i != atom.index)
            return [((), 1.0), *(((Atom(name, "level", i),), -1.0) for i in others)]
        if atom.kind == "contrast":
            return [((Atom(name, "level", i),), w) for i, w in enumerate(matrix[:, atom.index])]
        one, *weights = np.linalg.pinv(np.column_stack([np.ones(len(matrix)), matrix]))[
            :, atom.index
        ]
        return [((), one), *(((Atom(name, "contrast", i),), w) for i, w in enumerate(weights))]
