"""Mixed precision: computes a region of a float16 model in float32. Weights stay float16 in the file."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Mapping, MutableMapping

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from conformance.core.dtypes import FLOAT16
from conformance.workarounds.graphs import list_subgraphs, remove_unused_nodes, set_nodes
from conformance.workarounds.inference import StaticAnalysis

# A tensor stays float16 only if other inputs may make it this many times larger than was measured.
HEADROOM = 4
_MAX_SAFE_MAGNITUDE = float(np.finfo(FLOAT16).max) / HEADROOM
_MIN_SAFE_MAGNITUDE = float(np.finfo(FLOAT16).smallest_normal) * HEADROOM
_WIDE_SUFFIX = "/float32"
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_MOVEMENT_OPERATORS = {
    *("Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad", "Reshape"),
    *("Shape", "Size", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"),
}
_NORM_OPERATORS = ("Add", "Cast", "Div", "Mul", "Pow", "Reciprocal", "ReduceMean", "Sqrt", "Sub")
# They amplify rounding errors, or accumulate them over an axis or over layers.
_SENSITIVE_OPERATORS = {
    *("Add", "AveragePool", "Cos", "CumSum", "Div", "Exp", "GlobalAveragePool", "Log", "LogSoftmax", "Pow"),
    *("Reciprocal", "Sin", "Softmax", "Sqrt", "Sub", "Sum", "Tan"),
}


def get_node_id(node: NodeProto) -> str:
    return next(filter(None, node.output), "")


class PrecisionPlanner:
    """Selects regions, which are sets of node ids, and promotes them."""

    def __init__(self, model: ModelProto) -> None:
        analysis = StaticAnalysis(model)
        self._nodes = list(analysis.iter_nodes())
        self.float16_names = {name for name, dtype in analysis.dtypes.items() if dtype == FLOAT16}
        self._consumers: defaultdict[str, list[NodeProto]] = defaultdict(list)
        for node in self._nodes:
            for name in node.input:
                self._consumers[name].append(node)
            # ONNX infers nothing for a contrib operator, or downstream of one.
            if node.output and node.output[0] not in analysis.dtypes and self._is_float16_by_default(node):
                statistics = node.output[1:3] if "LayerNorm" in node.op_type else ()
                self.float16_names.update(set(node.output) - {"", *statistics})
        self._promotable = [node for node in self._nodes if self._is_promotable(node)]

    def _is_float16_by_default(self, node: NodeProto) -> bool:
        is_not_float = node.op_type in (
            "Shape",
            "Size",
            "Cast",
            "Equal",
            "Less",
            "Greater",
            "ArgMax",
            "ArgMin",
        )
        return not is_not_float and not self.float16_names.isdisjoint(node.input)

    def _is_promotable(self, node: NodeProto) -> bool:
        if list_subgraphs(node) or any(word in node.op_type for word in ("Sequence", "Optional", "BitCast")):
            return False
        return not self.float16_names.isdisjoint(
            [*node.input, *(node.output if node.op_type == "Cast" else ())]
        )

    def select_all(self) -> set[str]:
        return set(map(get_node_id, self._promotable))

    def select_overflowing(self, magnitudes: Mapping[str, float], peak_names: Collection[str]) -> set[str]:
        """The nodes that write or read a tensor without headroom.

        `magnitudes` has each tensor's largest absolute value. `peak_names` are larger than their node's inputs.
        """
        logits, region = self._find_logits(), set[str]()
        for node in self._promotable:
            for name in self.float16_names.intersection(node.output):
                magnitude = magnitudes.get(name, 0)
                is_mask = name in logits and name not in peak_names and get_node_id(node) not in region
                # The reciprocal of a large value is subnormal, and a GPU may flush it to zero.
                underflows = node.op_type in ("Div", "Reciprocal") and 0 < magnitude < _MIN_SAFE_MAGNITUDE
                if underflows or (magnitude > _MAX_SAFE_MAGNITUDE and not is_mask):
                    region.update(map(get_node_id, [node, *self._consumers[name]]))
        region |= self._select_residual_streams(region)
        return region | self._select_enclosed(region)

    def _select_residual_streams(self, region: set[str]) -> set[str]:
        """The chains of residual sums that `region` reads, with what writes their terms and what normalises them.

        A stream's outliers depend on single tokens, and can grow a hundredfold from one input to another, so no
        measured range gives it headroom.
        """
        producers = {name: node for node in self._promotable for name in node.output}
        sums = [
            node
            for node in self._promotable
            if node.op_type.startswith("Skip")
            or (node.op_type == "Add" and producers.keys() >= set(node.input))
        ]
        sums_by_name = defaultdict(list)
        for node in sums:
            for name in (*node.input[:2], *node.output):
                sums_by_name[name].append(node)
        pending = [name for node in self._promotable if get_node_id(node) in region for name in node.input]
        stream: set[str] = set()
        while pending:
            if (name := pending.pop()) and name in sums_by_name and name not in stream:
                stream.add(name)
                pending += [each for node in sums_by_name[name] for each in (*node.input[:2], *node.output)]
        selected = {get_node_id(producers[name]) for name in stream if name in producers}
        for node in reversed(self._promotable):  # a term may be a product plus a bias
            if get_node_id(node) in selected and node.op_type == "Add":
                selected.update(get_node_id(producers[name]) for name in node.input if name in producers)
        for node in self._promotable:
            if not stream.isdisjoint(node.input) and (
                node.op_type in _NORM_OPERATORS or "Norm" in node.op_type
            ):
                selected.add(get_node_id(node))
                stream.update(node.output)
        return selected

    def _select_enclosed(self, region: set[str]) -> set[str]:
        """The nodes between two nodes of `region`, which need more casts in float16 than in float32."""
        wide_names = {name for node in self._nodes if get_node_id(node) in region for name in node.output}
        enclosed = set()
        for node in self._promotable:
            consumers = {get_node_id(each) for name in node.output for each in self._consumers[name]}
            if consumers and consumers <= region and not wide_names.isdisjoint(node.input):
                enclosed.add(get_node_id(node))
        return enclosed

    def _find_logits(self) -> set[str]:
        """The tensors that are only added to a Softmax's input, where a very negative value is a mask."""
        logits: set[str] = set()
        for name in (name for node in reversed(self._nodes) for name in node.output):
            if self._consumers[name] and all(
                node.op_type in ("Softmax", "Shape")
                or (node.op_type in {"Add", "Cast", *_MOVEMENT_OPERATORS} and logits.issuperset(node.output))
                for node in self._consumers[name]
            ):
                logits.add(name)
        return logits

    def select_sensitive(self) -> set[str]:
        return {
            get_node_id(node)
            for node in self._promotable
            if node.op_type in _SENSITIVE_OPERATORS
            or node.op_type.startswith("Reduce")
            or "Norm" in node.op_type
        }

    def promote_region(self, model: ModelProto, region: Collection[str]) -> int:
        """Edits `model`, and returns the number of promoted nodes. Only the region's boundary has casts."""
        return self._promote_graph(model.graph, set(region) & self.select_all(), {})

    def _promote_graph(
        self, graph: GraphProto, region: set[str], outer_names: MutableMapping[str, str]
    ) -> int:
        wide_names = ChainMap({}, outer_names)  # the float32 version of each float16 tensor that has one
        nodes, narrowed_names, count = [], set(), 0
        for node in graph.node:
            count += sum(self._promote_graph(each, region, wide_names) for each in list_subgraphs(node))
            # Moving float16 data, such as the rows of an embedding table, loses nothing.
            is_exact = node.op_type in _MOVEMENT_OPERATORS and wide_names.keys().isdisjoint(node.input)
            if get_node_id(node) not in region or is_exact:
                nodes.append(node)
                continue
            narrowed_names.update(self.float16_names.intersection(node.output))
            nodes.extend(self._promote_node(node, wide_names))
            count += 1
        if narrowed_names or count:
            set_nodes(graph, nodes)
            remove_unused_nodes(graph, narrowed_names)
        return count

    def _promote_node(self, node: NodeProto, wide_names: MutableMapping[str, str]) -> Iterator[NodeProto]:
        for index, name in enumerate(node.input):
            if name in self.float16_names:
                if name not in wide_names:
                    wide_names[name] = name + _WIDE_SUFFIX
                    yield _make_cast(name, wide_names[name], TensorProto.FLOAT)
                node.input[index] = wide_names[name]
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
        narrowed = [(index, name) for index, name in enumerate(node.output) if name in self.float16_names]
        for index, name in narrowed:
            node.output[index] = wide_names[name] = name + _WIDE_SUFFIX
        yield node
        yield from (_make_cast(wide_names[name], name, TensorProto.FLOAT16) for _, name in narrowed)


def _make_cast(source: str, destination: str, data_type: int) -> NodeProto:
    return helper.make_node("Cast", [source], [destination], f"{destination}/Cast", to=data_type)
