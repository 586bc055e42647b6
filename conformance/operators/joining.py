"""Concat."""

from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding.functions import concatenate
from conformance.sampling.draw import Call, Draw, Scale
from conformance.sampling.values import FULL_RANGES


def draw_concat(draw: Draw) -> Call:
    shape = draw.shape(1, label="shape")
    axis = draw.axis(len(shape), negative=draw.opset >= 11, label="axis")
    has_many_inputs = draw.scale == Scale.SMALL and draw.boolean(
        0.2, label="has_many_inputs"
    )  # more than a shader has binding slots
    count = (
        draw.integer(1, 35, label="count")
        if has_many_inputs
        else draw.choice(1, 2, 3, 4, weights=(1, 5, 3, 1), label="small_count")
    )
    inputs = [draw.tensor(shape, values=FULL_RANGES, label="input")]
    for _ in range(count - 1):
        shape[axis] = (
            0
            if draw.boolean(0.1, label="is_empty")
            else draw.integer(
                1,
                5 if draw.is_within_size_limit(*shape) and draw.scale < Scale.LARGE else 1,
                label="axis_dimension",
            )
        )
        inputs.append(draw.tensor(shape, values=FULL_RANGES, label="other_input"))
    return Call(
        [inputs[i] for i in draw.permutation(count, label="input_order")] if count <= 4 else inputs,
        {"axis": axis},
    )


@operator(draw_concat)
def Concat(*inputs: Approx, axis: int) -> Approx:
    return concatenate(inputs, axis)
