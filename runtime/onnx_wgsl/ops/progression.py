"""Range."""

import math

from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, read_scalar


@operator()
def Range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    span, step = read_scalar(limit) - read_scalar(start), read_scalar(delta)
    if step == 0 or not math.isfinite(span / step):
        raise InvalidInput(f"steps of {step} do not cover {span}")
    count = math.ceil(span / step) if isinstance(step, float) else -(-span // step)
    result = Tensor.empty([max(count, 0)], start.dtype)
    launch_kernel(
        "progression", {"T": start.dtype}, threads=result.size, result=result, start=start, delta=delta
    )
    return result
