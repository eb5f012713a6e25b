"""A likelihood term and its derivatives on one block of rows."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any, Literal, NamedTuple

import numpy as np
import pytensor.tensor as pt
from scipy import sparse

from pymc_laplace.backend.derivatives import gradients
from pymc_laplace.backend.program import Program, full_batch
from pymc_laplace.graph.convexity import form_of
from pymc_laplace.graph.gram import grams
from pymc_laplace.graph.rows import RowStructure

type Wanted = Literal["density", "force", "gradient", "curvature", "pointwise", "coupling"]

#: Elements per intermediate array: long enough to hide Python's overhead, short enough for cache.
BLOCK_ELEMENTS = 200_000


class _Piece(NamedTuple):
    predictor: int
    design: int | None  # a position among the block's arrays
    length: int  # rows of the head
    width: int  # columns of the head and of the predictor
    first: int  # the predictor's first row in W


class RowFunction:
    """Evaluates a `RowStructure` on blocks. It holds no data, so it is cheap to send to workers.

    A block is a list of row-aligned arrays, in the order of `arrays_of`. Heads have the shape
    (length, width, batch).
    """

    def __init__(self, structure: RowStructure) -> None:
        self._output, self._columns = structure.output, list(structure.columns)
        self._predictors = list(structure.predictors)
        self.pieces: list[_Piece] = []
        self._per_row, self.width, position = [], 0, len(self._columns)
        for number, (variable, pieces) in enumerate(structure.predictors.items()):
            width = int(np.prod(variable.type.shape))
            for piece in pieces:
                shared = piece.design is None
                length = 1 if shared else piece.head.type.shape[0]
                self.pieces.append(
                    _Piece(number, None if shared else position, length, width, self.width)
                )
                position += not shared
            self._per_row.append(any(piece.design is not None for piece in pieces))
            self.width += width
        self._slopes = gradients(self._output.sum(), self._predictors)
        self._programs: dict[Wanted, Program] = {}
        self._weights: dict[tuple, Program] = {}

    @property
    def is_quadratic(self) -> bool:
        """Whether the term is a quadratic in all that differs from row to row."""
        inputs = [v for v, own in zip(self._predictors, self._per_row, strict=True) if own]
        form = form_of([self._output], inputs + self._columns, lambda v: getattr(v, "data", None))
        return form.degree <= 2 and all(v.type.dtype.startswith("float") for v in self._columns)

    @staticmethod
    def arrays_of(structure: RowStructure) -> list[Any]:
        """List the row-aligned arrays that the term reads."""
        pieces = [piece for pieces in structure.predictors.values() for piece in pieces]
        return [*structure.columns.values(), *(p.design for p in pieces if p.design is not None)]

    def _examples(self, rows_last: bool) -> dict[Any, np.ndarray]:
        sizes = [(3 if per_row else 1, 2) for per_row in self._per_row]
        sizes += [(3, 1)] * len(self._columns)
        return {
            variable: np.ones(
                variable.type.shape + ((1, size[0]) if rows_last else size), variable.type.dtype
            )
            for variable, size in zip(self._predictors + self._columns, sizes, strict=True)
        }

    def program(self, wanted: Wanted) -> Program:
        """Return the function of a row that a request needs, tracing it on first use."""
        wanted = "density" if wanted == "coupling" else wanted
        if wanted not in self._programs:
            value = [self._output if wanted == "pointwise" else self._output.sum()]
            slopes = self._slopes if wanted in ("force", "gradient", "curvature") else []
            outputs = slopes if wanted == "force" else value + slopes
            examples = self._examples(rows_last=wanted == "curvature")
            if wanted == "curvature":
                tangents = [variable.type() for variable in self._predictors]
                examples |= dict(zip(tangents, self._directions, strict=True))
                along = sum((s * t).sum() for s, t in zip(slopes, tangents, strict=True))
                outputs += gradients(along, self._predictors)
            self._programs[wanted] = Program(examples, {}, outputs, value if slopes else (), 2)
        return self._programs[wanted]

    @cached_property
    def _directions(self) -> list[np.ndarray]:
        """One unit tangent per column of W, along the first batch axis."""
        widths = [int(np.prod(variable.type.shape)) for variable in self._predictors]
        units = np.split(np.eye(self.width), np.cumsum(widths)[:-1])
        return [
            unit.reshape(*variable.type.shape, self.width, 1)
            for unit, variable in zip(units, self._predictors, strict=True)
        ]

    def weights(
        self, heads: Sequence[np.ndarray], block: Sequence[Any], columns: list[int]
    ) -> list:
        """Return the (row, batch) array of each entry of W between some of its columns."""
        key = tuple(columns)
        if key not in self._weights:
            slopes = pt.concatenate([slope.ravel() for slope in self._slopes])
            rows = [
                pt.concatenate([g.ravel() for g in gradients(slopes[c], self._predictors)])
                for c in key
            ]
            outputs = [-row[column] for row in rows for column in key]
            self._weights[key] = Program(self._examples(False), {}, outputs, [self._output], 2)
        shape = block[0].shape[0], heads[0].shape[-1]
        return [np.broadcast_to(w, shape) for w in self._weights[key](*self._inputs(heads, block))]

    def prepare(self, block: Sequence[Any]) -> list[Any]:
        """Turn index vectors into sparse matrices, whose products gather and scatter."""
        block = list(block)
        for piece in self.pieces:
            if piece.design is not None and (index := block[piece.design]).ndim == 1:
                if index.size and not -piece.length <= index.min() <= index.max() < piece.length:
                    raise IndexError(f"The model indexes past the end of {piece.length} values.")
                parts = np.ones(len(index)), index % piece.length, np.arange(len(index) + 1)
                block[piece.design] = sparse.csr_array(parts, shape=(len(index), piece.length))
        return block

    def __call__(self, wanted: Wanted, heads: Sequence[np.ndarray], block: Sequence[Any]) -> dict:
        """Return sums over the block's rows.

        The keys are "value", a piece's number for the gradient in its head, and
        (piece, column, piece, column) for the blocks of A'WA on and above the diagonal.
        """
        rows, batch = block[0].shape[0], heads[0].shape[-1]
        if wanted == "coupling":
            # A'WA for weights in general position has every entry that it can ever have.
            weights = np.random.default_rng(0).uniform(1, 2, (rows, 1))
            shapes = [(*variable.type.shape, rows, 1) for variable in self._predictors]
            return self._grams([np.broadcast_to(weights, shape) for shape in shapes], block, rows)
        inputs = self._inputs(heads, block)
        outputs = self._run(wanted, inputs, rows, batch)
        if wanted == "pointwise":
            return {"value": np.broadcast_to(outputs[0], (*outputs[0].shape[:-2], rows, batch))}
        sums: dict = {} if wanted == "force" else {"value": _total(outputs.pop(0), rows, batch)}
        if wanted == "density":
            return sums
        for number, piece in enumerate(self.pieces):
            slope = outputs[piece.predictor]
            slope = slope.reshape(piece.width, *slope.shape[-2:])
            if piece.design is None:
                sums[number] = _total(slope, rows, batch)[None]
            else:
                slope = np.broadcast_to(slope, (piece.width, rows, batch))
                sums[number] = product(block[piece.design].T, slope.swapaxes(0, 1)).swapaxes(0, 1)
        if wanted == "curvature":
            sums |= self._grams(outputs[len(self._predictors) :], block, rows)
        return sums

    def _inputs(self, heads: Sequence[np.ndarray], block: Sequence[Any]) -> list[np.ndarray]:
        predictors: list[Any] = [None] * len(self._predictors)
        for piece, head in zip(self.pieces, heads, strict=True):
            at = piece.design
            part = head.swapaxes(0, 1) if at is None else product(block[at], head)
            total = predictors[piece.predictor]
            predictors[piece.predictor] = part if total is None else total + part
        return [
            *(
                values.reshape(variable.type.shape + values.shape[1:])
                for values, variable in zip(predictors, self._predictors, strict=True)
            ),
            *(np.moveaxis(a, 0, -1)[None, ..., None] for a in block[: len(self._columns)]),
        ]

    def _run(self, wanted: Wanted, inputs: list[np.ndarray], rows: int, batch: int) -> list:
        program = self.program(wanted)

        def run(part: list[np.ndarray]) -> list[np.ndarray]:
            if wanted != "curvature":
                return program(*part)
            outputs = program(*(a.swapaxes(-1, -2) for a in part), *self._directions)
            return [a.swapaxes(-1, -2) for a in outputs]

        step = self.rows_per_step(wanted, batch)
        if rows <= 2 * step:
            return run(inputs)
        outputs: list[np.ndarray] = []
        for start in range(0, rows, step):
            at = (..., slice(start, start + step), slice(None))
            parts = run([a if a.shape[-2] == 1 else a[at] for a in inputs])
            outputs = outputs or [np.empty((*a.shape[:-2], rows, a.shape[-1])) for a in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[at] = part
        return outputs

    def rows_per_step(self, wanted: Wanted, batch: int) -> int:
        """Return how many rows keep the intermediate arrays in cache."""
        batch = self.width if wanted == "curvature" else batch
        return max(16, BLOCK_ELEMENTS // (batch * self.program(wanted).width))

    def _grams(self, second: list[np.ndarray], block: Sequence[Any], rows: int) -> dict:
        second = [np.broadcast_to(a, (*a.shape[:-2], rows, self.width)) for a in second]
        blocks: dict = {}
        for (i, a), (j, b) in combinations_with_replacement(enumerate(self.pieces), 2):
            left, right = (None if p.design is None else block[p.design] for p in (a, b))
            pairs = [(s, t) for s in range(a.width) for t in range(s if i == j else 0, b.width)]
            own, other = np.transpose(pairs)
            weights = second[a.predictor].reshape(a.width, rows, self.width)
            found = grams(left, -weights[own, :, b.first + other], right)
            blocks |= {(i, s, j, t): gram for (s, t), gram in zip(pairs, found, strict=True)}
        return blocks


def _total(values: np.ndarray, rows: int, batch: int) -> np.ndarray:
    total = values[..., 0, :] * float(rows) if values.shape[-2] == 1 else values.sum(axis=-2)
    return full_batch(total, batch)


def product(matrix: Any, stack: np.ndarray) -> np.ndarray:
    """Multiply an (m, k) matrix into a (k, width, batch) stack, giving (width, m, batch)."""
    if sparse.issparse(matrix):
        parts = [matrix @ stack[:, column] for column in range(stack.shape[1])]
        return parts[0][None] if len(parts) == 1 else np.stack(parts)
    if stack.shape[2] == 1:
        return (stack[..., 0].T @ matrix.T)[..., None]
    return matrix @ stack.swapaxes(0, 1)
