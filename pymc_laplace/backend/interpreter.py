"""A compiled interpreter of scalar instructions, which runs the steps of small loops.

NumPy takes half a microsecond a call, and a loop makes thousands. Compiling each model's loop
would take seconds. This is compiled once, for all models, and Numba keeps it on disk.
"""

import numba
import numpy as np

from pymc_laplace.backend.opcodes import Opcode

_compiled = numba.njit(cache=True, nogil=True, error_model="numpy")


@_compiled
def _apply(code: int, a: float, b: float, c: float) -> float:
    if code == Opcode.EXP:
        return np.exp(a)
    if code == Opcode.LOG:
        return np.log(a)
    if code == Opcode.WHERE:
        return b if a != 0 else c
    if code == Opcode.MAXIMUM:
        return a if a >= b or np.isnan(a) else b
    if code == Opcode.LESS:
        return 1.0 if a < b else 0.0
    if code == Opcode.EQUAL:
        return 1.0 if a == b else 0.0
    if code == Opcode.ABS:
        return np.abs(a)
    if code == Opcode.LOG1P:
        return np.log1p(a)
    if code == Opcode.EXPM1:
        return np.expm1(a)
    if code == Opcode.TANH:
        return np.tanh(a)
    if code == Opcode.SIN:
        return np.sin(a)
    if code == Opcode.COS:
        return np.cos(a)
    return np.power(a, b)


@_compiled
def run(
    steps: int,
    loads: np.ndarray,
    instructions: np.ndarray,
    stores: np.ndarray,
    registers: np.ndarray,
    memory: np.ndarray,
    masked: bool,
) -> None:
    """Repeat the instructions on every column of the registers.

    An instruction is (code, result, a, b, c). A load or a store is (register, row, stride), and at
    step t it uses the memory's row + t * stride.
    """
    members = range(registers.shape[1])
    for t in range(steps):
        for i in range(len(loads)):
            to, row = loads[i, 0], loads[i, 1] + t * loads[i, 2]
            for j in members:
                registers[to, j] = memory[row, j]
        for i in range(len(instructions)):
            code, to = instructions[i, 0], instructions[i, 1]
            a, b, c = instructions[i, 2], instructions[i, 3], instructions[i, 4]
            # The commonest have loops of their own, which the compiler vectorises.
            if code == Opcode.MULTIPLY:
                for j in members:
                    x, y = registers[a, j], registers[b, j]
                    registers[to, j] = 0.0 if masked & ((x == 0) | (y == 0)) else x * y
            elif code == Opcode.ADD:
                for j in members:
                    registers[to, j] = registers[a, j] + registers[b, j]
            elif code == Opcode.SUBTRACT:
                for j in members:
                    registers[to, j] = registers[a, j] - registers[b, j]
            elif code == Opcode.DIVIDE:
                for j in members:
                    x = registers[a, j]
                    registers[to, j] = 0.0 if masked & (x == 0) else x / registers[b, j]
            elif code == Opcode.SQRT:
                for j in members:
                    registers[to, j] = np.sqrt(registers[a, j])
            else:
                for j in members:
                    registers[to, j] = _apply(
                        code, registers[a, j], registers[b, j], registers[c, j]
                    )
        for i in range(len(stores)):
            source, row = stores[i, 0], stores[i, 1] + t * stores[i, 2]
            for j in members:
                memory[row, j] = registers[source, j]
