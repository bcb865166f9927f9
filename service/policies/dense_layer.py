"""A linear layer and its ReLU, for compiled code. This is where the actors spend their time."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from service.policies.arrays import Floats, Ints
from service.policies.compiled import compiled

# This many sums fit the registers of a recent processor.
_BLOCK = 64


@compiled
def dense_layer(x: Floats, weight: Floats, used: Ints, y: Floats) -> None:
    """`weight` is [input, output], with the bias as its last row. `used` is room to work in.

    Most inputs are zero, and are skipped. NaN gets through.
    """
    inputs, outputs, count = len(weight) - 1, weight.shape[1], 0
    for row in range(inputs):
        used[count] = row
        count += x[row] != 0
    for column in range(outputs):
        y[column] = weight[inputs, column]
    for first in range(0, outputs - _BLOCK + 1, _BLOCK):
        _add_rows(x, weight, used, count, first, y)
    for column in range(outputs - outputs % _BLOCK, outputs):
        for place in range(count):
            y[column] += x[used[place]] * weight[used[place], column]
    for column in range(outputs):
        y[column] = 0 if y[column] < 0 else y[column]


def _typed_add_rows(_: Any, x: Any, weight: Any, used: Any, count: Any, first: Any, y: Any) -> Any:
    """`y[block] += x[rows] @ weight[rows, block]`, for `used[:count]` and the block from `first`.

    It is written as one vector, since a plain loop is compiled to store every sum at every step.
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

        def block(array: Any, offset: Any) -> Any:
            return build.bitcast(build.gep(array.data, [offset]), vector.as_pointer())

        sums = cgutils.alloca_once_value(build, build.load(block(y, first), align=4))
        with cgutils.for_range(build, count) as loop:
            row = build.load(build.gep(used.data, [loop.index]))
            value = build.load(build.gep(x.data, [row]))
            values = build.insert_element(vector(None), value, lanes.element(0))
            values = build.shuffle_vector(values, values, lanes([0] * _BLOCK))
            offset = build.add(build.mul(row, build.extract_value(weight.shape, 1)), first)
            weights = build.load(block(weight, offset), align=4)
            products = build.fmul(values, weights, flags=["contract"])
            build.store(build.fadd(build.load(sums), products, flags=["contract"]), sums)
        build.store(build.load(sums), block(y, first), align=4)

    return types.void(x, weight, used, types.intp, types.intp, y), emit


_add_rows: Any = intrinsic(_typed_add_rows)
