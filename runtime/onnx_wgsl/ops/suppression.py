"""Non-maximum suppression."""

from onnx_wgsl.dtypes import BOOL, INT64, UINT32
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.kernels.scan import find_nonzero
from onnx_wgsl.kernels.sort import argsort
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.ops.gathering import Gather, GatherElements
from onnx_wgsl.ops.selection import unravel_indices
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply, read_scalar

_BLOCK = 64  # as in `Progress` of suppress.wgsl


@operator()
def NonMaxSuppression(
    boxes: Tensor,
    scores: Tensor,
    max_count: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise InvalidInput(
            f"boxes of shape {list(boxes.shape)} do not fit scores of shape {list(scores.shape)}"
        )
    images, classes, width = scores.shape
    indices = argsort(scores, descending=True)
    if score_threshold is None:
        is_selected = Tensor.full(scores.shape, True, BOOL).copy()
    else:
        is_selected = apply(
            "less", score_threshold.reshape(), GatherElements(scores, indices, axis=2), dtype=BOOL
        )
    arguments = {
        "width": width,
        "classes": classes,
        "max_count": min(max(read_scalar(max_count or 0), 0), width),
        "centered": center_point_box,
        "threshold": read_scalar(iou_threshold or 0),
        "is_selected": is_selected,
        "progress": Tensor.empty((images, classes, 1 + _BLOCK, 4), UINT32),
        "boxes": boxes,
        "indices": indices,
    }
    for start in range(0, width, _BLOCK):
        end = min(start + _BLOCK, width)
        launch_kernel("suppress.choose", threads=images * classes, start=start, end=end, **arguments)
        launch_kernel(
            "suppress.suppress", threads=images * classes * (width - end), start=start, end=end, **arguments
        )
    positions = find_nonzero(is_selected)
    result = unravel_indices(positions, scores.shape)
    result[2] = Gather(indices.reshape(indices.size), positions).cast(INT64)
    return result.permute(1, 0)
