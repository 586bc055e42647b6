"""Products with weights in the 4-bit formats of bitsandbytes."""

import numpy as np

from conformance.core.dtypes import UINT8
from conformance.operators.registry import MICROSOFT, operator
from conformance.rounding import Approx
from conformance.sampling.draw import Call, Draw, Scale
from conformance.sampling.values import SMALL_RANGES, make_bounded_ranges

_FP4_MAGNITUDES = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
# NF4 holds quantiles of the normal distribution, scaled to [-1, 1].
_NF4_NEGATIVES = (1, 0.69619280, 0.52507305, 0.39491749, 0.28444138, 0.18477343, 0.09105004)
_NF4_POSITIVES = (0, 0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1)
_CODEBOOKS = (np.r_[_FP4_MAGNITUDES, -_FP4_MAGNITUDES], np.r_[np.negative(_NF4_NEGATIVES), _NF4_POSITIVES])


def draw_matmul_bnb4(draw: Draw) -> Call:
    block_size = draw.choice(16, 32, 64, 128, label="block_size")
    inner_size = 1 + draw.integer(0, 1 if draw.scale == Scale.HUGE else 70, label="K")
    columns = draw.dimension(empty=False, label="N")
    rows, count = draw.shape(1, 3, empty=False, label="rows"), inner_size * columns
    inputs = [
        draw.tensor([*rows, inner_size], values=SMALL_RANGES, label="A"),
        draw.tensor([-(-count // 2)], UINT8, make_bounded_ranges(0, 255), label="B"),
        draw.tensor([-(-count // block_size)], values=make_bounded_ranges(0.1, 2), label="absmax"),
    ]
    quant_type = draw.choice(1, 0, label="quant_type")
    return Call(inputs, {"K": inner_size, "N": columns, "block_size": block_size, "quant_type": quant_type})


@operator(draw_matmul_bnb4, domain=MICROSOFT)
def MatMulBnb4(
    a: Approx,
    packed: Approx,
    scales: Approx,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Approx:
    """Blocks run across the rows of the weights. A byte holds its first code in the high bits."""
    codes = np.stack(np.divmod(packed.value.ravel(), 16), -1).ravel()[: N * K]
    levels = Approx.exact(_CODEBOOKS[quant_type][codes], a.dtype).add_rounding_error()
    weights = (levels * scales.reshape(-1)[np.arange(N * K) // block_size]).reshape(N, K)
    return a @ (weights.transpose() if transB else weights)
