"""The embedding layer of BERT models, as ONNX Runtime's optimiser fuses it."""

from onnx_wgsl.dtypes import INT32
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.kernels.reduce import reduce, standardize
from onnx_wgsl.ops.gathering import Gather
from onnx_wgsl.ops.logic import Equal
from onnx_wgsl.registry import MICROSOFT, operator
from onnx_wgsl.tensor import Tensor


@operator(domain=MICROSOFT)
def EmbedLayerNormalization(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
    outputs: int = 1,
) -> list[Tensor]:
    if input_ids.ndim != 2 or (segment_ids is None) != (segments is None):
        raise InvalidInput("input_ids must have rank 2, and segment_ids and segment_embedding come together")
    batch_size, length = input_ids.shape
    total = Gather(words, input_ids).widen() + Gather(positions, position_ids or Tensor.arange(length))
    if segments is not None and segment_ids is not None:
        total += Gather(segments, segment_ids)
    results = [standardize(total, [-1], epsilon, gamma, beta, dtype=words.dtype).result]
    if outputs > 1 and mask is None:
        results.append(Tensor.full([batch_size], 0, INT32))
    elif outputs > 1 and mask is not None:
        results.append(reduce("sum", Equal(mask, Tensor.from_host(1, INT32)).cast(INT32), [1]))
    return results + ([total.cast(words.dtype)] if outputs > 2 else [])
