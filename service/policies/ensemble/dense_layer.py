"""A linear layer and its ReLU, for compiled code. This is where the actors spend their time."""

import os
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from service.policies.arrays import Floats, Ints
from service.policies.compiled import compiled

# This many sums fit the registers of a recent processor. Plain Python has no blocks.
_BLOCK = sys.maxsize if os.environ.get("NUMBA_DISABLE_JIT", "0") != "0" else 64


@compiled
def dense_layer(x: Floats, weight: Floats, used: Ints, y: Floats) -> None:
    """`weight` is [input, output], with the bias as its last row. `used` is room to work in.

    Most inputs are zero, and are skipped. NaN gets through.
    """
    inputs, outputs, count = len(weight) - 1, weight.shape[1], 0
    for row in range(inputs):
        used[count] = row
        count += x[row] != 0
    for first in range(0, outputs - _BLOCK + 1, _BLOCK):
        _fill_block(x, weight, used, count, first, y)
    for column in range(outputs - outputs % _BLOCK, outputs):
        total = weight[inputs, column]
        for place in range(count):
            total += x[used[place]] * weight[used[place], column]
        y[column] = 0 if total < 0 else total


def _typed_fill_block(
    _: Any, x: Any, weight: Any, used: Any, count: Any, first: Any, y: Any
) -> Any:
    """What the last loop above does, for a block of columns at once.

    It is written as one vector, since plain loops are compiled to store every sum at every step.
    """
    if not all(array.layout == "C" for array in (x, weight, used, y)):
        return None

    def emit(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        x, weight, used, y = (
            context.make_array(signature.args[place])(context, build, arguments[place])
            for place in (0, 1, 2, 5)
        )
        count, first = arguments[3:5]
        vector, lanes = (ir.VectorType(kind, _BLOCK) for kind in (ir.FloatType(), ir.IntType(32)))

        rows, columns = cgutils.unpack_tuple(build, weight.shape)

        def block(array: Any, row: Any) -> Any:
            place = build.add(build.mul(row, columns), first)
            return build.bitcast(build.gep(array.data, [place]), vector.as_pointer())

        bias = build.load(block(weight, build.sub(rows, rows.type(1))), align=4)
        sums, zeros = cgutils.alloca_once_value(build, bias), vector(None)
        with cgutils.for_range(build, count) as loop:
            row = build.load(build.gep(used.data, [loop.index]))
            value = build.load(build.gep(x.data, [row]))
            values = build.insert_element(zeros, value, lanes.element(0))
            values = build.shuffle_vector(values, values, lanes([0] * _BLOCK))
            weights = build.load(block(weight, row), align=4)
            products = build.fmul(values, weights, flags=["contract"])
            build.store(build.fadd(build.load(sums), products, flags=["contract"]), sums)
        totals = build.load(sums)
        totals = build.select(build.fcmp_ordered("<", totals, zeros), zeros, totals)
        build.store(totals, block(y, rows.type(0)), align=4)

    return types.void(x, weight, used, types.intp, types.intp, y), emit


_fill_block: Any = intrinsic(_typed_fill_block)
