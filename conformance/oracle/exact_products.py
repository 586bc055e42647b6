"""Rewrites quantised products so that ONNX Runtime's CPU kernels give the same, exact result on every host.

On x86 without VNNI, a product of uint8 and int8 operands saturates in 16-bit pairs. Adding 128 to an int8
operand and to its zero point leaves the result unchanged, and selects the exact uint8 kernel.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, inliner, shape_inference


class _Operand(NamedTuple):
    """The input indices of an 8-bit tensor and of its zero point."""

    data: int
    zero_point: int


# The first operand is None where the kernel itself quantises a float input to uint8.
_OPERANDS: dict[str, tuple[_Operand | None, ...]] = {
    "MatMulInteger": (_Operand(0, 2), _Operand(1, 3)),
    "ConvInteger": (_Operand(0, 2), _Operand(1, 3)),
    "QLinearMatMul": (_Operand(0, 2), _Operand(3, 5)),
    "QLinearConv": (_Operand(0, 2), _Operand(3, 5)),
    "QGemm": (_Operand(0, 2), _Operand(3, 5)),
    "MatMulIntegerToFloat": (_Operand(0, 4), _Operand(1, 5)),
    "QAttention": (_Operand(0, 6), _Operand(1, 7)),
    "DynamicQuantizeMatMul": (None, _Operand(1, 3)),
    "DynamicQuantizeLSTM": (None, _Operand(1, 9), _Operand(2, 11)),
}
HOST_DEPENDENT_OPERATORS = frozenset({*_OPERANDS, "MatMulNBits"})  # on the CPU, without the rewrite
_DOMAINS = ("", "ai.onnx", "com.microsoft")
_SIGN_OFFSET = 128
_FALLBACK_OPSET = 21  # for a model that imports only com.microsoft


def rewrite_quantized_products(serialized: bytes) -> bytes:
    """Returns the model with uint8 operands and no `accuracy_level`, or `serialized` if it needs no change.

    The conversions are nodes, so they cover fed and computed operands, and external data is not read. This
    edits the protobuf directly, because importing onnx_ir would add a second to the start of every worker.
    """
    model = onnx.load_model_from_string(serialized)
    if model.functions:  # operand types are known only at the call sites
        model = inliner.inline_local_functions(model)
    products = list(_iter_products(model.graph, {}))
    if any(TensorProto.UNDEFINED in dtypes for _, _, dtypes in products):
        model = shape_inference.infer_shapes(model)
        products = list(_iter_products(model.graph, {}))
    is_changed, names = False, (f"exact_products:{index}" for index in count())
    for graph, node_index, dtypes in reversed(products):  # so that insertions keep the earlier indices valid
        node = graph.node[node_index]
        # Above level 1, MatMulNBits quantises its float input in a way that depends on the instruction set.
        for attribute in [x for x in node.attribute if x.name == "accuracy_level"]:
            node.attribute.remove(attribute)
            is_changed = True
        if set(dtypes) == {TensorProto.INT8}:  # int8 by int8 is exact
            continue
        for operand, dtype in zip(_OPERANDS.get(node.op_type, ()), dtypes):
            if operand is not None and dtype == TensorProto.INT8:
                is_changed = True
                for conversion in reversed(
                    [x for index in operand for x in _convert_input(node, index, names)]
                ):
                    graph.node.insert(node_index, conversion)
    if not is_changed:
        return serialized
    if not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
        model.opset_import.add(domain="", version=_FALLBACK_OPSET)
    return model.SerializeToString()


def iter_subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH)


def _iter_products(
    graph: GraphProto, outer_dtypes: dict[str, int]
) -> Iterator[tuple[GraphProto, int, list[int]]]:
    """Yields the graph, the index and the operand types of each product, in the order of the nodes."""
    declared = (*graph.input, *graph.value_info, *graph.output)
    dtypes = outer_dtypes | {x.name: x.type.tensor_type.elem_type for x in declared}
    dtypes |= {x.name: x.data_type for x in graph.initializer}
    for index, node in enumerate(graph.node):
        for subgraph in iter_subgraphs(node):
            yield from _iter_products(subgraph, dtypes)
        if node.domain in _DOMAINS and (
            node.op_type in _OPERANDS or any(x.name == "accuracy_level" for x in node.attribute)
        ):
            yield (
                graph,
                index,
                [_get_operand_dtype(node.input, x, dtypes) for x in _OPERANDS.get(node.op_type, ())],
            )


def _get_operand_dtype(inputs: Sequence[str], operand: _Operand | None, dtypes: dict[str, int]) -> int:
    """Returns the type that the operand shares with its zero point, or UNDEFINED, which is 0."""
    if operand is None:
        return TensorProto.UINT8
    return max((dtypes.get(inputs[index], 0) for index in operand if index < len(inputs)), default=0)


def _convert_input(node: NodeProto, index: int, names: Iterator[str]) -> list[NodeProto]:
    """Redirects the int8 input `index` to the returned nodes, which convert it. An omitted zero point is 0."""
    nodes: list[NodeProto] = []

    def add_node(op_type: str, *inputs: str, **attributes: Any) -> str:
        name = next(names)
        nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    node.input.extend([""] * (index + 1 - len(node.input)))
    shifted = add_node("Constant", value=helper.make_tensor("", TensorProto.INT32, [], [_SIGN_OFFSET]))
    if node.input[index]:
        shifted = add_node("Add", add_node("Cast", node.input[index], to=TensorProto.INT32), shifted)
    node.input[index] = add_node("Cast", shifted, to=TensorProto.UINT8)
    return nodes
