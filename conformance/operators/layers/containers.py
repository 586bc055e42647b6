"""Lists of tensors and optional inputs, as scripted PyTorch models export them."""

from onnx import helper

from conformance.operators.registry import layer
from conformance.sampling.bodies import Body
from conformance.sampling.draw import as_int64
from conformance.sampling.layers import LayerBuilder


def _draw_list(graph: LayerBuilder, shape: list[int]) -> str:
    return graph.add_node("SequenceConstruct", *(graph.draw_input(shape) for _ in range(2)))


@layer("SequenceConstruct", "ConcatFromSequence", "SequenceErase", "SequenceMap")
def build_hidden_state_list(graph: LayerBuilder) -> None:
    states = _draw_list(graph, graph.draw_token_shape())
    if graph.op == "SequenceErase":
        states = graph.add_operator(states)
    elif graph.op == "SequenceMap":
        body = Body(graph.draw, "body", {})
        x = body.add_input(graph.draw.dtype, [None] * 3)
        states = graph.add_operator(states, body=body.make_graph([body.add_node("Relu", [x], x)]))
    graph.add_node("ConcatFromSequence", states, axis=1)


@layer("SequenceEmpty", "SequenceInsert")
def build_list_append(graph: LayerBuilder) -> None:
    empty = graph.add_node("SequenceEmpty", dtype=helper.np_dtype_to_tensor_dtype(graph.draw.dtype))
    states = graph.add_node("SequenceInsert", empty, graph.draw_input(graph.draw_token_shape()))
    graph.add_node("ConcatFromSequence", states, axis=1, new_axis=1)


@layer("SplitToSequence", "SequenceAt", "SequenceLength")
def build_chunk_list(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    chunks = graph.add_node("SplitToSequence", graph.draw_input(shape), as_int64(shape[2] // 2), axis=2)
    if graph.op == "SequenceLength":
        graph.add_operator(chunks)
    else:
        graph.add_node("SequenceAt", chunks, as_int64(graph.draw.choice(0, -1, label="position")))


@layer("Optional", "OptionalGetElement", "OptionalHasElement")
def build_optional_input(graph: LayerBuilder) -> None:
    optional = graph.add_node("Optional", graph.draw_input(graph.draw_token_shape()))
    graph.add_node("OptionalGetElement" if graph.op == "Optional" else graph.op, optional)
