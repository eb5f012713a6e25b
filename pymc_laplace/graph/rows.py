"""Find, in a likelihood's graph, linear predictors and a function of one row.

A term of the form sum_i f(eta_i, data_i), with each predictor eta = sum of design @ head and the
heads any functions of the parameters, has curvature A'WA in the heads. It can also be summed over
blocks of rows, wherever they are stored.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor import special
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_laplace.backend.kernels import SPARSE_PRODUCTS
from pymc_laplace.backend.tracing import evaluate
from pymc_laplace.graph.rewrites import op_of

# W has this many entries, squared, per row. Past it the generic Hessian is no slower.
_MAX_PREDICTORS = 100
_ALONG_AXIS = (CAReduce, CumOp, Join, special.Softmax, special.LogSoftmax, special.LogSumExp)
_ELEMENTWISE = (Elemwise, special.XLogY, special.XLog1PY, special.LogAddExp)


@dataclass(frozen=True)
class Piece:
    """design @ head. The design is a matrix or an index vector; None repeats the head."""

    head: Any
    design: Any = None


@dataclass(frozen=True)
class RowStructure:
    """A term taken apart."""

    rows: int
    #: The term for one row.
    output: Any
    #: The pieces that add up to each of its parameter-dependent inputs.
    predictors: dict[Any, list[Piece]]
    #: The values, for all rows, of its other inputs.
    columns: dict[Any, Any]
    #: Terms without rows that were part of it.
    rest: list[Any]


class _NotRowwiseError(Exception):
    pass


def is_lazy(array: Any) -> bool:
    """Tell a Dask array from one in memory."""
    return hasattr(array, "to_delayed")


def find_rows(term: Any, inputs: Sequence[Any], data: Mapping[Any, Any]) -> RowStructure | None:
    """Take a term apart, or return None if its rows are not separate."""
    rest = []
    while isinstance(op := op_of(term), Sum | ps.Switch):
        first, *others = term.owner.inputs
        if isinstance(op, Sum):
            term = first
        elif all(first.type.broadcastable) and _is_minus_infinity(others[1]):
            rest.append(pt.switch(first, 0.0, -np.inf))
            term = others[0]
        else:
            break
    if not term.ndim or (term.type.shape[0] or 0) < 2:
        return None
    splitter = _Splitter(term, inputs, data)
    try:
        output = splitter.one_row(term)
    except _NotRowwiseError:
        return None
    width = sum(int(np.prod(variable.type.shape)) for variable in splitter.predictors)
    gains = splitter.found_design or not splitter.used_identity
    if not (gains and 0 < width <= _MAX_PREDICTORS):
        return None
    return RowStructure(splitter.rows, output, splitter.predictors, splitter.columns, rest)


def _has_unknown_shape(node: Any) -> bool:
    return any(None in getattr(variable.type, "shape", ()) for variable in node.inputs)


def _is_minus_infinity(variable: Any) -> bool:
    return isinstance(variable, Constant) and bool(np.all(variable.data == -np.inf))


class _Splitter:
    def __init__(self, term: Any, inputs: Sequence[Any], data: Mapping[Any, Any]) -> None:
        self.rows, self.data = term.type.shape[0], data
        self.varying = set(inputs)
        self.lazy = {variable for variable, value in data.items() if is_lazy(value)}
        self.uses: Counter = Counter()
        for node in toposort([term]):
            self.uses.update(node.inputs)
            for kind in (self.varying, self.lazy):
                if not kind.isdisjoint(node.inputs):
                    kind.update(node.outputs)
        self.predictors: dict[Any, list[Piece]] = {}
        self.columns: dict[Any, Any] = {}
        self.found_design = self.used_identity = False
        self._done: dict[Any, Any] = {}

    def one_row(self, variable: Any) -> Any:
        """Return the variable as it is for a single row."""
        if variable not in self._done:
            if None in variable.type.shape:
                raise _NotRowwiseError
            self._done[variable] = self._translate(variable).astype(variable.type.dtype)
        return self._done[variable]

    def _has_rows(self, variable: Any) -> bool:
        return variable.type.shape[:1] == (self.rows,)

    def _value(self, variable: Any) -> Any:
        if variable in self.data:
            return self.data[variable]
        if variable in self.lazy:
            if isinstance(op_of(variable), ps.Cast | SpecifyShape):
                return self._value(variable.owner.inputs[0])
            raise _NotRowwiseError
        return evaluate([variable], self.data)[0]

    def _translate(self, variable: Any) -> Any:
        has_rows = self._has_rows(variable)
        if not has_rows and (variable in self.lazy or variable.type.shape[:1] not in ((), (1,))):
            raise _NotRowwiseError
        if variable not in self.varying and (variable in self.data or variable not in self.lazy):
            value = self._value(variable)
            if not has_rows or (isinstance(value, np.ndarray) and not value.strides[0]):
                return pt.constant(np.array(value[:1] if has_rows else value))
            column = pt.tensor(dtype=variable.type.dtype, shape=(1, *value.shape[1:]))
            self.columns[column] = value
            return column
        if not has_rows:
            return self._predictor([Piece(variable.astype("float64"))], variable.type.shape)
        shape = (1, *variable.type.shape[1:])
        if variable.owner and _has_unknown_shape(variable.owner):
            return self._opaque(variable)
        if piece := self._piece(variable):
            return self._predictor([piece], shape)
        if isinstance(op_of(variable), ps.Add):
            return self._sum(self._summands(variable), shape)
        if variable.owner and (result := self._rowwise(variable.owner)) is not None:
            return result
        return self._opaque(variable)

    def _opaque(self, variable: Any) -> Any:
        """Take a variable whose rows cannot be computed alone as a predictor in itself."""
        if variable in self.lazy or not variable.type.dtype.startswith("float"):
            raise _NotRowwiseError
        self.used_identity = True
        shape = (1, *variable.type.shape[1:])
        return self._predictor([Piece(variable, np.arange(self.rows))], shape)

    def _predictor(self, pieces: list[Piece], shape: tuple[int, ...]) -> Any:
        variable = pt.tensor(dtype="float64", shape=shape)
        self.predictors[variable] = pieces
        return variable

    def _summands(self, total: Any) -> list[Any]:
        """Flatten a sum of sums."""
        terms = []
        for term in total.owner.inputs:
            nested = isinstance(op_of(term), ps.Add) and self.uses[term] == 1
            terms += self._summands(term) if nested and self._has_rows(term) else [term]
        return terms

    def _sum(self, terms: list[Any], shape: tuple[int, ...]) -> Any:
        """Gather the linear terms of a sum into one predictor, which keeps W small."""
        pieces, others = [], []
        for term in terms:
            piece = None
            if None in term.type.shape:
                raise _NotRowwiseError
            if term in self.varying and term.type.shape[1:] == shape[1:] and self.uses[term] == 1:
                piece = self._piece(term) if self._has_rows(term) else Piece(term.astype("float64"))
            pieces += [piece] if piece else []
            others += [] if piece else [self.one_row(term)]
        return pt.add(*others, self._predictor(pieces, shape)) if pieces else pt.add(*others)

    def _piece(self, variable: Any) -> Piece | None:
        op = op_of(variable)
        if variable.owner is None or variable not in self.varying:
            return None
        first, *others = variable.owner.inputs
        if isinstance(op, DimShuffle) and op.new_order[0] == 0:
            piece = self._piece(first)
            return piece and Piece(op(piece.head), piece.design)
        if isinstance(op, (Dot, *SPARSE_PRODUCTS)) and first.ndim == 2:
            design, head = first, others[0]
        elif isinstance(op, AdvancedSubtensor) and op.idx_list[0] == 0 and len(others) == 1:
            design, head = others[0], first
            if design.ndim != 1 or design.type.dtype == "bool":
                return None
        elif isinstance(op, AdvancedSubtensor) and variable.ndim == 1:
            return self._cells(variable)
        else:
            return None
        if design in self.varying or head in self.lazy or None in head.type.shape:
            return None
        self.found_design = True
        values = self._value(design)
        # Narrow integers would overflow in arithmetic with the number of levels.
        return Piece(head, values.astype("int64", copy=False) if design.ndim == 1 else values)

    def _cells(self, variable: Any) -> Piece | None:
        """Write table[i, j], which picks a cell for each row, as one index into the flat table."""
        table, *indices = variable.owner.inputs
        fixed = self.varying.isdisjoint(indices) and variable not in self.lazy
        if not fixed or self._has_rows(table) or None in table.type.shape:
            return None
        cells = np.arange(np.prod(table.type.shape)).reshape(table.type.shape)
        self.found_design = True
        index = self._value(variable.owner.op(pt.constant(cells), *indices))
        return Piece(table.reshape((cells.size,)), index)

    def _rowwise(self, node: Any) -> Any:
        """Apply a node's op to one row, if it treats each row alone."""
        op, (first, *others) = node.op, node.inputs
        if isinstance(op, _ELEMENTWISE) and len(node.outputs) == 1:
            return op(*map(self.one_row, node.inputs))
        if isinstance(op, Alloc):
            shape = node.outputs[0].type.shape
            return (
                pt.alloc(self.one_row(first), 1, *shape[1:]) if first.ndim == len(shape) else None
            )
        if not self._has_rows(first):
            return None
        if isinstance(op, SpecifyShape):
            return self.one_row(first)
        if isinstance(op, DimShuffle) and op.new_order[0] == 0:
            return op(self.one_row(first))
        if isinstance(op, _ALONG_AXIS) and op.axis is not None and 0 not in np.ravel(op.axis):
            return op(*map(self.one_row, node.inputs))
        if self.varying.intersection(others):
            return None
        if isinstance(op, Subtensor) and op.idx_list[0] == slice(None):
            return op(self.one_row(first), *map(pt.constant, evaluate(others, self.data)))
        if isinstance(op, AdvancedSubtensor) and op.idx_list == (0, 1) and first.ndim == 2:
            return self._pick(first, *others)
        return None

    def _pick(self, table: Any, row: Any, column: Any) -> Any:
        """Write table[arange(n), column], a categorical's likelihood, as a masked sum."""
        if not np.array_equal(np.ravel(self._value(row)), np.arange(self.rows)):
            return None
        if column.type.shape not in ((self.rows,), (self.rows, 1)) or row.ndim != column.ndim:
            return None
        width, chosen = table.type.shape[1], self.one_row(column)
        mask = pt.eq((chosen if column.ndim == 2 else chosen[:, None]) % width, np.arange(width))
        masked = pt.switch(mask, self.one_row(table), 0.0)
        return masked.sum(axis=1, keepdims=column.ndim == 2)
