"""Prove from a graph that it is concave, or a polynomial, in some of its inputs.

The rules are those of disciplined convex programming (Grant, Boyd and Ye, 2006). What they cannot
prove is merely explored, so they cover common likelihoods and no more.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pytensor.graph.traversal import toposort

from pymc_laplace.graph.rewrites import op_of

#: Ops that are linear, with weights that are not negative, in all their real inputs.
LINEAR = {
    *("Add", "Identity", "Cast", "Sum", "XReduce", "ViewOp", "Second", "ExtractDiag", "Split"),
    *("DimShuffle", "Transpose", "ExpandDims", "Squeeze", "Reshape", "SpecifyShape", "Join"),
    *("Subtensor", "AdvancedSubtensor", "IncSubtensor", "AdvancedIncSubtensor", "Index"),
    *("MakeVector", "Concat", "Alloc", "TensorFromXTensor", "XTensorFromTensor", "CumOp"),
}
PRODUCTS = {"Mul", "TrueDiv", "Dot", "StructuredDot", "Einsum"}
_SELECTIONS = {"DimShuffle", "Reshape", "SpecifyShape", "Subtensor", "AdvancedSubtensor", "Alloc"}


def op_name(variable: Any) -> str:
    """Name a variable's op, alike for its tensor, batched and named-dimension versions."""
    op = op_of(variable)
    name = type(getattr(op, "scalar_op", None) or getattr(op, "core_op", op)).__name__
    if name == "CumOp" and op.mode != "add":
        return "CumProd"
    return type(op).__name__ if type(op).__name__ in ("Sum", "Prod", "Max", "Min") else name


@dataclass(frozen=True)
class Form:
    """What is proved of every element of a variable, as a function of the inputs."""

    degree: float = np.inf
    concave: bool = False
    convex: bool = False
    #: The form of its logarithm, if it is known to be positive.
    log: "Form | None" = None

    def __neg__(self) -> "Form":
        return Form(self.degree, self.convex, self.concave)


_CONSTANT, _AFFINE, _UNKNOWN = Form(0, True, True), Form(1, True, True), Form()
_CONCAVE, _CONVEX = Form(concave=True), Form(convex=True)


def _sum(forms: Sequence[Form]) -> Form:
    degree = max(form.degree for form in forms)
    return Form(degree, all(f.concave for f in forms), all(f.convex for f in forms))


def form_of(terms: Sequence[Any], inputs: Sequence[Any], value: Callable[[Any], Any]) -> Form:
    """Return the form of a sum. `value` computes what does not depend on the inputs, or is None."""
    forms = dict.fromkeys(inputs, _AFFINE)
    for node in toposort(terms, blockers=inputs):
        known = [forms.get(variable, _CONSTANT) for variable in node.inputs]
        if any(form.degree for form in known):
            form = _apply(op_name(node.outputs[0]), node, known, value)
            forms |= dict.fromkeys(node.outputs, form)
    return _sum([forms.get(term, _CONSTANT) for term in terms])


def _scaled(form: Form, factors: Sequence[Any], value: Callable) -> Form:
    """Multiply by constants, whose signs matter only to what is curved."""
    for factor in factors if form.degree > 1 else ():
        number = value(factor)
        if number is None or not np.max(number) <= 0 <= np.max(number) * np.min(number):
            form = form if number is not None and np.min(number) >= 0 else Form(form.degree)
        else:
            form = -form
    return replace(form, log=None)


def _apply(name: str, node: Any, forms: list[Form], value: Callable) -> Form:
    first, varying = forms[0], [form for form in forms if form.degree]
    fixed = [v for v, form in zip(node.inputs, forms, strict=True) if not form.degree]
    is_real = [v.type.dtype.startswith("float") for v in node.inputs if hasattr(v.type, "dtype")]
    if name in ("Shape", "Shape_i") or (name == "Second" and not forms[1].degree):
        return _CONSTANT
    if (
        name == "EQ"
        and (first.concave or first.convex)
        and np.all(value(node.inputs[1]) == -np.inf if len(fixed) == 1 else False)
    ):
        return _CONSTANT  # a guard against the log of zero, which no proved form reaches
    if name in ("GE", "GT", "LE", "LT", "EQ", "NEQ") and first.log and len(fixed) == 1:
        # A positive quantity compares with zero the same way everywhere.
        return _CONSTANT if np.all(value(fixed[0]) == 0) else _UNKNOWN
    if not node.outputs[0].type.dtype.startswith("float") or any(
        form.degree and not real for form, real in zip(forms, is_real, strict=False)
    ):
        return _UNKNOWN
    if name in _SELECTIONS or name in ("CheckParameterValue", "Assert"):
        return first
    if name in LINEAR or name == "Switch":
        return _sum(forms)
    if name in ("Neg", "Sub"):
        return _sum([*forms[:-1], -forms[-1]])
    if name in PRODUCTS and len(varying) == 1 and (name != "TrueDiv" or first.degree):
        scaled = _scaled(varying[0], fixed, value)
        keeps_log = varying[0].log and name in ("Mul", "TrueDiv")
        keeps_log = keeps_log and all(
            np.min(value(v) if value(v) is not None else 0) > 0 for v in fixed
        )
        return replace(scaled, log=varying[0].log) if keeps_log else scaled
    if name in PRODUCTS - {"TrueDiv"}:
        factors = [v for v, form in zip(node.inputs, forms, strict=True) if form.degree]
        is_square = name == "Mul" and len(factors) == 2 and factors[0] is factors[1]
        square = Form(sum(f.degree for f in varying), convex=is_square and varying[0].degree == 1)
        return _scaled(square, fixed, value)
    if name in ("SolveTriangular", "Solve", "CholeskySolve") and not first.degree:
        return forms[1] if forms[1].degree == 1 else _UNKNOWN
    if name in ("XLogY", "XLog1PY"):
        log = forms[1].log if name == "XLogY" and not first.degree else None
        return _scaled(log, fixed, value) if log else _UNKNOWN
    if name == "Sqr" or (name == "Pow" and not forms[1].degree and np.all(value(fixed[0]) == 2)):
        return Form(2 * first.degree, convex=first.degree == 1)
    if name == "Exp":
        return Form(convex=first.convex, log=replace(first, log=None))
    if name == "Log":
        return first.log or _UNKNOWN
    if name in ("Softplus", "LogSumExp", "LogAddExp") and _sum(forms).convex:
        return _CONVEX
    if name in ("LogNdtr", "LogNormalCdf") and first.concave:
        return _CONCAVE
    by_name = {"Abs": _CONVEX, "LogSoftmax": _CONCAVE, "Softmax": Form(log=_CONCAVE)}
    return by_name.get(name, _UNKNOWN) if first.degree == 1 else _UNKNOWN
