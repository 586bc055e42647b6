"""Rewrites a decoder's MatMulNBits nodes into fewer, since a decoding step costs the host time for each dispatch."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
from onnx import helper

from onnx_wgsl.registry import MICROSOFT

_MAX_MERGED_CODES = 1 << 25  # dequantized, these fit one binding of WebGPU's default size
_RESIDUAL_INPUT, _NORM_SCALE_INPUT = 6, 7  # of ops.matmul_nbits.MatMulNBits, after the inputs of the schema
_RMS_NORMS = ("SimplifiedLayerNormalization", "RMSNormalization")


class FusedGraph(NamedTuple):
    nodes: list[onnx.NodeProto]
    weights: dict[str, list[onnx.TensorProto]]  # each weight is the concatenation of these initializers


def list_nodes(graph: onnx.GraphProto) -> FusedGraph:
    return FusedGraph(list(graph.node), {x.name: [x] for x in graph.initializer})


def fuse_nodes(graph: onnx.GraphProto) -> FusedGraph:
    nodes, weights = list_nodes(graph)
    if any(map(_is_projection, nodes)):
        nodes = _merge_shared_inputs(nodes, graph, weights)
        for rewrite in (_fold_gates, _split_skip_norms, _fold_norms, _fold_residuals):
            nodes = rewrite(nodes, _count_reads(nodes, graph))
    return FusedGraph(nodes, weights)


def _is_projection(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type, len(node.output)) == (MICROSOFT, "MatMulNBits", 1)


def _get_attribute(node: onnx.NodeProto, name: str, default: Any = 0) -> Any:
    return next((helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)


def _count_reads(nodes: Iterable[onnx.NodeProto], graph: onnx.GraphProto) -> Counter[str]:
    counts = Counter(value.name for value in graph.output)
    for node in nodes:
        counts.update(node.input)
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            counts.update(_count_reads(body.node, body))
    return counts


def _merge_shared_inputs(
    nodes: list[onnx.NodeProto], graph: onnx.GraphProto, weights: dict[str, list[onnx.TensorProto]]
) -> list[onnx.NodeProto]:
    """Replaces the products of one input with a single product, if nothing else reads their weights."""
    read_counts, overridable = _count_reads(nodes, graph), {value.name for value in graph.input}
    private = {
        name: x for name, (x,) in weights.items() if read_counts[name] == 1 and name not in overridable
    }
    groups: defaultdict[object, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        if _is_projection(node) and (key := _get_merge_key(node, private)):
            groups[key].append(index)
    replacements: dict[int, list[onnx.NodeProto]] = {}
    for indices in groups.values():
        members = [nodes[index] for index in indices]
        code_count = sum(_get_attribute(node, "N") for node in members) * _get_attribute(members[0], "K")
        if len(members) > 1 and code_count <= _MAX_MERGED_CODES:
            replacements |= {index: [] for index in indices}
            replacements[indices[0]] = _merge_projections(members, weights)
    return [new for index, node in enumerate(nodes) for new in replacements.get(index, [node])]


def _get_merge_key(node: onnx.NodeProto, private: Mapping[str, onnx.TensorProto]) -> object:
    """Nodes with equal keys differ only in their columns. None for a node that cannot be merged."""
    column_count, has_block_indices = _get_attribute(node, "N"), any(node.input[4:5])
    if column_count < 1 or has_block_indices or not all(name in private for name in node.input[1:] if name):
        return None
    layouts = [
        name and (private[name].data_type, *divmod(math.prod(private[name].dims), column_count))
        for name in node.input[1:]
    ]
    if any(layout and (not layout[1] or layout[2]) for layout in layouts):
        return None
    attributes = frozenset(x.SerializeToString() for x in node.attribute if x.name != "N")
    return node.input[0], attributes, *layouts


def _merge_projections(
    members: Sequence[onnx.NodeProto], weights: dict[str, list[onnx.TensorProto]]
) -> list[onnx.NodeProto]:
    """Returns one product for all `members`, and the Split of its columns. Joins their entries in `weights`."""
    first, column_counts = members[0], [_get_attribute(node, "N") for node in members]
    for node in members[1:]:
        for name, merged_name in zip(node.input[1:], first.input[1:]):
            if name:
                weights[merged_name] += weights.pop(name)
    product, outputs = f"{first.output[0]}\0merged", [x.output[0] for x in members]
    merged = helper.make_node(
        first.op_type, first.input, [product], first.name, domain=MICROSOFT, N=sum(column_counts)
    )
    merged.attribute.extend(x for x in first.attribute if x.name != "N")
    if len(set(column_counts)) == 1:
        return [merged, helper.make_node("Split", [product], outputs, axis=-1, num_outputs=len(members))]
    sizes = f"{first.output[0]}\0sizes"
    weights[sizes] = [helper.make_tensor(sizes, onnx.TensorProto.INT64, [len(members)], column_counts)]
    return [merged, helper.make_node("Split", [product, sizes], outputs, axis=-1)]


def _copy_with_inputs(node: onnx.NodeProto, inputs: Mapping[int, str]) -> onnx.NodeProto:
    result = copy.copy(node)
    result.input.extend([""] * (max(inputs) + 1 - len(node.input)))
    for index, name in inputs.items():
        result.input[index] = name
    return result


def _find_private_products(nodes: list[onnx.NodeProto], read_counts: Counter[str]) -> dict[str, int]:
    """Returns the index of each product that has one reader, by the name of its output."""
    return {
        node.output[0]: index
        for index, node in enumerate(nodes)
        if _is_projection(node) and read_counts[node.output[0]] == 1
    }


def _fold_gates(nodes: list[onnx.NodeProto], read_counts: Counter[str]) -> list[onnx.NodeProto]:
    """Moves `gate * Sigmoid(gate) * up` into the product whose halves are `gate` and `up`."""
    products, folded = _find_private_products(nodes, read_counts), dict(enumerate(nodes))
    indices = {
        (node.op_type, *sorted(node.input)): index
        for index, node in enumerate(nodes)
        if node.op_type in ("Sigmoid", "Mul") and not node.domain and len(node.output) == 1
    }

    def find_chain(gate: str, up: str) -> list[int]:
        """Returns the indices of the three nodes; none if one is missing, or if another reads a value."""
        chain: list[int] = []
        for op_type, operand in (("Sigmoid", gate), ("Mul", gate), ("Mul", up)):
            previous = [nodes[index].output[0] for index in chain[-1:]]
            index = indices.get((op_type, *sorted([operand, *previous])))
            if index is None or any(read_counts[name] > 1 for name in previous):
                return []
            chain.append(index)
        return chain if (read_counts[gate], read_counts[up]) == (2, 1) else []

    for index, split in enumerate(nodes):
        position = products.get(split.input[0]) if _is_bisection(split) else None
        if position is None or _get_attribute(nodes[position], "N") % 2:
            continue
        for half in (0, 1):
            if chain := find_chain(split.output[half], split.output[1 - half]):
                folded[position] = product = copy.copy(nodes[position])
                product.output[0] = nodes[chain[-1]].output[0]
                product.attribute.append(helper.make_attribute("gate_half", half))
                for each in (index, *chain):
                    del folded[each]
    return list(folded.values())


def _is_bisection(node: onnx.NodeProto) -> bool:
    """Returns whether `node` splits the last axis into halves."""
    return (
        (node.domain, node.op_type) == ("", "Split")
        and (len(node.input), len(node.output)) == (1, 2)
        and _get_attribute(node, "axis") == -1
        and _get_attribute(node, "num_outputs", 2) == 2
        and not _get_attribute(node, "split")
    )


def _split_skip_norms(nodes: list[onnx.NodeProto], read_counts: Counter[str]) -> list[onnx.NodeProto]:
    """Writes a norm of a product's residual sum as Add and RMS norm, which the next rewrites fold."""
    products, result = _find_private_products(nodes, read_counts), []
    for node in nodes:
        is_splittable = (
            (node.domain, node.op_type) == (MICROSOFT, "SkipSimplifiedLayerNormalization")
            and [*map(bool, node.output)] == [True, False, False, True]
            and len(node.input) == 3
            and not products.keys().isdisjoint(node.input[:2])
        )
        if is_splittable:
            total, epsilon = node.output[3], _get_attribute(node, "epsilon", 1e-12)
            result.append(helper.make_node("Add", node.input[:2], [total], node.name))
            node = helper.make_node(
                _RMS_NORMS[0], [total, node.input[2]], node.output[:1], node.name, epsilon=epsilon
            )
        result.append(node)
    return result


def _fold_norms(nodes: list[onnx.NodeProto], read_counts: Counter[str]) -> list[onnx.NodeProto]:
    """Moves each RMS norm of the last axis into the product that is its only reader."""
    norms = {
        node.output[0]: index
        for index, node in enumerate(nodes)
        if node.op_type in _RMS_NORMS
        and (node.domain, len(node.input), len(node.output)) == ("", 2, 1)
        and (_get_attribute(node, "axis", -1), read_counts[node.output[0]]) == (-1, 1)
    }
    folded = dict(enumerate(nodes))
    for index, node in enumerate(nodes):
        if _is_projection(node) and node.input[0] in norms:
            norm = folded.pop(norms[node.input[0]])
            folded[index] = _copy_with_inputs(node, {0: norm.input[0], _NORM_SCALE_INPUT: norm.input[1]})
            folded[index].attribute.append(
                helper.make_attribute("epsilon", _get_attribute(norm, "epsilon", 1e-5))
            )
    return list(folded.values())


def _fold_residuals(nodes: list[onnx.NodeProto], read_counts: Counter[str]) -> list[onnx.NodeProto]:
    """Replaces each Add that is the only reader of a product with that product, which takes the other operand."""
    products, folded = _find_private_products(nodes, read_counts), dict(enumerate(nodes))
    for index, node in enumerate(nodes):
        if (node.domain, node.op_type, len(node.input)) != ("", "Add", 2) or node.attribute:
            continue
        for name, residual in (node.input, node.input[::-1]):
            if name in products:
                folded[index] = _copy_with_inputs(folded.pop(products[name]), {_RESIDUAL_INPUT: residual})
                folded[index].output[0] = node.output[0]
                break
    return list(folded.values())
