"""Derives what holds for a model's tensors on every input: types, static dimensions, constants and int64 ranges."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from conformance.core.dtypes import FLOAT32, INT32, INT64, Array, DType
from conformance.workarounds.builder import TensorInfo
from conformance.workarounds.graphs import iter_graphs

_MAX_CONSTANT_SIZE = 1024  # elements; larger constants are weights, whose values no rewrite needs
# Their int64 outputs are sizes or indices, which WebGPU's buffer limits keep within int32.
_INDEX_OPERATORS = ("Shape", "Size", "NonZero", "ArgMax", "ArgMin")
# Their output elements are elements of these inputs.
_SELECTED_INPUTS = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"), slice(1)),
    **dict.fromkeys(("Expand", "Tile", "Slice", "Split", "Gather", "GatherND", "GatherElements"), slice(1)),
    **dict.fromkeys(("Concat", "Min", "Max", "Clip"), slice(None)),
    "Where": slice(1, 3),
    "Range": slice(2),
    "Pad": slice(0, 3, 2),
}


def _copy_without_weights(model: ModelProto) -> ModelProto:
    """Also without declared intermediate shapes, which may hold only for the input that was traced."""
    graph = model.graph
    copy = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    for field in ("node", "input", "output", "value_info"):
        getattr(copy.graph, field).extend(getattr(graph, field))
    input_names = {value.name for value in graph.input}
    for tensor in graph.initializer:
        if tensor.name in input_names:  # the caller may override it
            continue
        if math.prod(tensor.dims) <= _MAX_CONSTANT_SIZE and tensor.data_location != TensorProto.EXTERNAL:
            copy.graph.initializer.append(tensor)
        else:
            copy.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    for each in iter_graphs(copy.graph):
        for value in (*each.value_info, *each.output):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    return copy


def _read_constant(node: NodeProto) -> Array | None:
    value = helper.get_attribute_value(node.attribute[0])
    if isinstance(value, TensorProto):
        return _read_tensor(value)
    dtype = {"value_int": INT64, "value_float": FLOAT32}.get(node.attribute[0].name.removesuffix("s"))
    return None if dtype is None else np.array(value, dtype)


def _read_tensor(tensor: TensorProto) -> Array | None:
    is_small = math.prod(tensor.dims) <= _MAX_CONSTANT_SIZE and tensor.data_location != TensorProto.EXTERNAL
    return numpy_helper.to_array(tensor) if is_small else None


class StaticAnalysis:
    """Tensors are identified by name. Nothing is known of a name that several subgraphs define, except its type."""

    def __init__(self, model: ModelProto) -> None:
        self._model = onnx.shape_inference.infer_shapes(_copy_without_weights(model), data_prop=True)
        self._graphs = list(iter_graphs(self._model.graph))
        self.dtypes: dict[str, DType] = {}
        self._shapes: dict[str, tuple[int | None, ...]] = {}
        self._constants: dict[str, Array | None] = {}
        defined_names: set[str] = set()
        self._ambiguous_names: set[str] = set()
        for graph in self._graphs:
            self._read_graph(graph)
            names = {each.name for each in (*graph.input, *graph.initializer)}
            names.update(name for node in graph.node for name in node.output)
            self._ambiguous_names |= names & defined_names
            defined_names |= names

    def _read_graph(self, graph: onnx.GraphProto) -> None:
        for value in (*graph.output, *graph.value_info, *graph.input):
            tensor_type = value.type.tensor_type
            if tensor_type.elem_type:
                self.dtypes[value.name] = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
            if tensor_type.HasField("shape"):
                self._shapes[value.name] = tuple(
                    each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else None
                    for each in tensor_type.shape.dim
                )
        for tensor in graph.initializer:
            self.dtypes[tensor.name] = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            self._shapes[tensor.name], self._constants[tensor.name] = tuple(tensor.dims), _read_tensor(tensor)
        for node in graph.node:
            if node.op_type == "Constant" and len(node.attribute) == 1:
                self._constants[node.output[0]] = _read_constant(node)

    def iter_nodes(self) -> Iterator[NodeProto]:
        """In topological order within each graph, outer graphs first."""
        return (node for graph in self._graphs for node in graph.node)

    @cached_property
    def _int32_range_names(self) -> set[str]:
        names = {name for name, x in self._constants.items() if x is not None and _fits_int32(x)}
        names |= {name for name, dtype in self.dtypes.items() if np.can_cast(dtype, INT32)} | {""}
        for node in self.iter_nodes():
            selected = slice(1) if node.op_type == "Cast" else _SELECTED_INPUTS.get(node.op_type)
            if node.op_type in _INDEX_OPERATORS or (selected and names.issuperset(node.input[selected])):
                names.update(set(node.output) - self._ambiguous_names)
        return names - self._ambiguous_names

    def describe_tensor(
        self, name: str, observed_dtype: DType, observed_shape: tuple[int, ...]
    ) -> TensorInfo:
        """The observed type and rank are taken to hold for every input. The observed dimensions are not."""
        shape = self._shapes.get(name)
        if name in self._ambiguous_names:
            return TensorInfo(observed_dtype, (None,) * len(observed_shape))
        if shape is None or len(shape) != len(observed_shape):
            shape = (None,) * len(observed_shape)
        shape = tuple(each if each == size else None for each, size in zip(shape, observed_shape))
        return TensorInfo(observed_dtype, shape, self._constants.get(name), name in self._int32_range_names)


def _fits_int32(array: Array) -> bool:
    return array.dtype == INT64 and np.array_equal(array, array.astype(INT32))
