"""Varies how a layer is exported and run: its neighbours, declared shapes, constants and earlier runs."""

from collections.abc import Sequence
from dataclasses import replace

from conformance.core.case import Case, Node
from conformance.core.dtypes import FLOATS
from conformance.generation.graphs import add_activation, can_extend
from conformance.generation.stale_memory import make_mask_case
from conformance.operators import interpreter
from conformance.rounding import Approx
from conformance.sampling.draw import Scale
from conformance.sampling.layers import LayerBuilder

# Choices, by label, for a layer that an optimiser can fuse; for one inside a graph with dynamic axes; and for
# one that runs after another model.
FUSIBLE_CHOICES = {"graph.optimize": True, "graph.is_inner": False, "graph.feeds_weights": False}
DYNAMIC_CHOICES = dict.fromkeys(
    ("graph.is_inner", "graph.has_producers", "graph.is_dynamic", "graph.declares_outputs"), True
)
HISTORY_CHOICES = {"graph.has_history": True, "graph.is_inner": False}


def vary_export(graph: LayerBuilder) -> Case:
    draw, outputs = graph.draw, graph.list_unread_outputs()
    case = graph.build_case(graph.op, outputs)
    if draw.scale == Scale.HUGE:
        return case
    if draw.boolean(0.15, label="graph.feeds_weights"):
        graph.constants -= graph.weights
    is_dynamic = graph.needs_symbols or draw.boolean(0.5, label="graph.is_dynamic")
    declared_outputs = {}
    if draw.scale < Scale.LARGE and draw.boolean(0.3, label="graph.is_inner"):
        results = interpreter.evaluate_case(case)
        if draw.boolean(0.6, label="graph.has_producers"):
            _add_producers(graph)
        outputs = [_add_consumers(graph, name, y) for name, y in zip(outputs, results)]
        if is_dynamic and draw.boolean(0.7, label="graph.declares_outputs"):
            declared_outputs = {
                name: (y.dtype, _declare_like_input(graph, y)) for name, y in zip(outputs, results)
            }
    shapes = {
        name: graph.symbolic_shapes.get(name, x.shape)
        for name, x in graph.inputs.items()
        if name not in graph.constants
    }
    optimize = draw.boolean(0.65, label="graph.optimize")
    is_repeated = draw.boolean(0.03 if len(graph.nodes) > 1 else 0.1, label="graph.is_repeated")
    can_read_masks = bool(graph.inputs) and draw.dtype in FLOATS and draw.scale < Scale.LARGE
    has_history = can_read_masks and draw.boolean(0.06, label="graph.has_history")
    return graph.build_case(
        graph.op,
        outputs,
        declared=shapes if is_dynamic else "static",
        declared_outputs=declared_outputs,
        optimize=optimize,
        repeats=3 if is_repeated else 1,
        history=(make_mask_case(graph.inputs.values(), draw.dtype),) if has_history else (),
    )


def _add_producers(graph: LayerBuilder) -> None:
    """Computes each activation with a node, if its distribution is symmetric and so stays the same."""
    nodes, graph.nodes = graph.nodes, []
    producers = {}
    for name, spec in graph.draw.get_tensor_specs(graph.inputs).items():
        if name in graph.symbolic_shapes and graph.inputs[name].dtype in FLOATS and spec.low == -spec.high:
            producers[name] = f"negated_{name}"
            graph.nodes.append(Node("Neg", (name,), (producers[name],)))
    graph.nodes += [
        replace(node, inputs=tuple(producers.get(name, name) for name in node.inputs)) for node in nodes
    ]


def _add_consumers(graph: LayerBuilder, name: str, result: Approx) -> str:
    if not can_extend(result, FLOATS):
        return name
    graph.dtype = result.dtype
    name = graph.add_node("Neg", name)
    return add_activation(graph, name) if graph.draw.boolean(0.5, label="graph.has_activation") else name


def _declare_like_input(graph: LayerBuilder, output: Approx) -> Sequence[int | str]:
    """Reuses the first activation's symbols, as `dynamic_axes` often does. That is wrong if a size has changed."""
    symbols = next(iter(graph.symbolic_shapes.values()), [])
    if len(symbols) != output.ndim:
        return output.shape
    return [symbol if isinstance(symbol, str) else size for symbol, size in zip(symbols, output.shape)]
