"""Sequences and optionals. They are Python containers of tensors, so most operators move no data."""

from onnx_wgsl.dtypes import BOOL, INT64
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.graph import Subgraph
from onnx_wgsl.kernels.concat import concatenate
from onnx_wgsl.layout import normalize_axis
from onnx_wgsl.ops.shaping import Unsqueeze
from onnx_wgsl.ops.slicing import Split
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, read_ints, read_scalar
from onnx_wgsl.values import TensorSequence


def _read_index(sequence: TensorSequence, position: Tensor | None, *, allow_end: bool = False) -> int:
    """Returns `position` as a non-negative index. The default is the last one that is allowed."""
    length = len(sequence.tensors)
    last = length if allow_end else length - 1
    index = last if position is None else int(read_scalar(position))
    if not -length <= index <= last:
        raise InvalidInput(f"position {index} is out of range for a sequence of {length} tensors")
    return index + length if index < 0 else index


@operator()
def SequenceEmpty(*, dtype: int = 1) -> TensorSequence:
    return TensorSequence(())


@operator()
def SequenceConstruct(*tensors: Tensor) -> TensorSequence:
    return TensorSequence(tensors)


@operator()
def SequenceLength(sequence: TensorSequence) -> Tensor:
    return Tensor.from_host(len(sequence.tensors), INT64)


@operator()
def SequenceAt(sequence: TensorSequence, position: Tensor) -> Tensor:
    return sequence.tensors[_read_index(sequence, position)]


@operator()
def SequenceInsert(sequence: TensorSequence, x: Tensor, position: Tensor | None = None) -> TensorSequence:
    index = _read_index(sequence, position, allow_end=True)
    return TensorSequence((*sequence.tensors[:index], x, *sequence.tensors[index:]))


@operator()
def SequenceErase(sequence: TensorSequence, position: Tensor | None = None) -> TensorSequence:
    index = _read_index(sequence, position)
    return TensorSequence(sequence.tensors[:index] + sequence.tensors[index + 1 :])


@operator()
def SplitToSequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    dimension = x.shape[normalize_axis(axis, x.ndim)]
    if split is None:
        return TensorSequence(
            tuple(x.slice_axis(axis, slice(n, n + 1) if keepdims else n) for n in range(dimension))
        )
    sizes = read_ints(split)
    if split.ndim == 0:
        if sizes[0] < 1:
            raise InvalidInput(f"split is {sizes[0]}, and must be positive")
        sizes = [min(sizes[0], dimension - start) for start in range(0, dimension, sizes[0])]
    return TensorSequence(tuple(Split(x, sizes, axis=axis, outputs=1) if sizes or dimension else ()))


@operator()
def ConcatFromSequence(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Tensor:
    if not sequence.tensors:
        raise InvalidInput("the sequence is empty")
    return concatenate(*(Unsqueeze(x, [axis]) if new_axis else x for x in sequence.tensors), axis=axis)


@operator()
def SequenceMap(
    first: TensorSequence, *others: TensorSequence | Tensor, body: Subgraph
) -> list[TensorSequence]:
    length = len(first.tensors)
    columns = [x.tensors if isinstance(x, TensorSequence) else (x,) * length for x in (first, *others)]
    if any(len(column) != length for column in columns):
        raise InvalidInput(f"the sequences have different lengths: {list(map(len, columns))}")
    rows = [body(*inputs) for inputs in zip(*columns)]
    return [TensorSequence(tuple(row[index] for row in rows)) for index in range(len(body.graph.outputs))]


@operator()
def Optional(
    value: Tensor | TensorSequence | None = None, *, type: object = None
) -> Tensor | TensorSequence | None:
    return value


@operator()
def OptionalHasElement(value: Tensor | TensorSequence | None = None) -> Tensor:
    return Tensor.from_host(value is not None, BOOL)


@operator()
def OptionalGetElement(value: Tensor | TensorSequence | None) -> Tensor | TensorSequence:
    if value is None:
        raise InvalidInput("the optional is empty")
    return value
