"""Traverses and edits a `ModelProto` in place. Whatever is not edited, such as external data references, is kept."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, NodeProto

type Body = GraphProto | onnx.FunctionProto


@dataclass(frozen=True, eq=False)
class NodeLocation:
    name: str  # as `conformance model` reports it: `outer/then_branch/inner`, `call/inner` or `Add#12`
    node: NodeProto
    bodies: tuple[Body, ...]  # the graph or function that holds the node, then the enclosing graphs


def load_model(path: Path) -> ModelProto:
    return onnx.load(path, format="protobuf", load_external_data=False)


def get_opsets(model: ModelProto) -> dict[str, int]:
    return {"": 1} | {
        "" if each.domain == "ai.onnx" else each.domain: each.version for each in model.opset_import
    }


def list_subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def iter_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for subgraph in list_subgraphs(node):
            yield from iter_graphs(subgraph)


def iter_node_locations(model: ModelProto) -> Iterator[NodeLocation]:
    """A node of a function is yielded once for each call."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    def visit(bodies: tuple[Body, ...], prefix: str) -> Iterator[NodeLocation]:
        for position, node in enumerate(bodies[0].node):
            name = prefix + (node.name or f"{node.op_type}#{position}")
            yield NodeLocation(name, node, bodies)
            if function := functions.get((node.domain, node.op_type, node.overload)):
                yield from visit((function,), f"{name}/")
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from visit((attribute.g, *bodies), f"{name}/{attribute.name}/")

    return visit((model.graph,), "")


def get_used_names(body: Body) -> set[str]:
    """The tensors that `body` or its subgraphs read or return."""
    names = {each if isinstance(each, str) else each.name for each in body.output}
    for node in body.node:
        names.update(node.input, *map(get_used_names, list_subgraphs(node)))
    return names


def set_nodes(body: Body, nodes: Iterable[NodeProto]) -> None:
    """`nodes` may include the current nodes. They are copied, so references to them become stale."""
    copies = GraphProto(node=nodes)
    del body.node[:]
    body.node.extend(copies.node)


def remove_unused_nodes(body: Body, candidates: set[str]) -> None:
    """Removes each node whose outputs are all in `candidates` and unused, with the outputs' declarations."""
    while True:
        unused = candidates - get_used_names(body)
        indices = [index for index, node in enumerate(body.node) if unused.issuperset(node.output)]
        if not indices:
            break
        for index in reversed(indices):
            del body.node[index]
    for index in reversed(range(len(body.value_info))):
        if body.value_info[index].name in unused:
            del body.value_info[index]
