"""The log of the normal distribution function, with derivatives that hold far into both tails."""

import math

import pytensor.tensor as pt
from pytensor.compile.builders import SymbolicOp
from pytensor.tensor import TensorLike, TensorVariable


class InverseMillsRatio(SymbolicOp):
    """φ(x) / Φ(x), the derivative of log Φ(x)."""

    inline = True

    def build_inner_graph(self, x: TensorVariable) -> list[TensorVariable]:
        """Overflow of erfcx, from x = 38, gives the right limit of zero."""
        return [math.sqrt(2 / math.pi) / pt.erfcx(-x / math.sqrt(2))]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[TensorVariable]:
        """Use the ratio's own differential equation, which never meets that overflow."""
        (x,), (ratio,), (cotangent,) = inputs, outputs, cotangents
        return [-cotangent * ratio * (x + ratio)]


class LogNormalCdf(SymbolicOp):
    """log Φ(x), element by element."""

    inline = True

    def build_inner_graph(self, x: TensorVariable) -> list[TensorVariable]:
        """Take both branches from the smaller tail, so that neither overflows when unused."""
        # Not abs(x), whose derivative at zero is zero.
        scaled_tail = pt.erfcx(pt.switch(x < 0, -x, x) / math.sqrt(2)) / 2
        exponent = -pt.sqr(x) / 2
        lower = pt.log(scaled_tail) + exponent
        return [pt.switch(x < 0, lower, pt.log1p(-scaled_tail * pt.exp(exponent)))]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[TensorVariable]:
        """Multiply by the inverse Mills ratio."""
        return [cotangents[0] * InverseMillsRatio()(inputs[0])]


def log_ndtr(x: TensorLike) -> TensorVariable:
    """Return log Φ(x), as `scipy.special.log_ndtr` does."""
    return LogNormalCdf()(pt.as_tensor_variable(x).astype("float64"))
