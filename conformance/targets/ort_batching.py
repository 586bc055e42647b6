"""Runs many independent models as one graph, which saves a session and a submission for each."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from itertools import islice

import onnx
from onnx import TensorProto

from conformance.targets.ort_options import OrtOptions
from conformance.targets.protocol import Declined, PlacedNode, RunRequest, RunResult, Session

_BATCH_SIZE = 64
_MAX_REQUEST_BYTES = 2**16  # a larger case costs more than its session
_MIN_GROUP_SIZE = 3


def get_batch_size(options: OrtOptions) -> int:
    """Merging renames the nodes, so it cannot apply with `forceCpuNodeNames`."""
    return 1 if "forceCpuNodeNames" in options.provider_options else _BATCH_SIZE


def run_batch(
    requests: Sequence[RunRequest], create_session: Callable[[bytes], Session], has_float16: bool
) -> list[RunResult | None]:
    """`create_session` loads a model without optimisation. If a merged graph fails, its results are None."""
    groups: dict[object, dict[int, onnx.ModelProto]] = defaultdict(dict)
    for index, request in enumerate(requests):
        if model := _parse_mergeable_model(request, has_float16):
            opsets = tuple((each.domain, each.version) for each in model.opset_import)
            groups[model.ir_version, opsets][index] = model
    results: dict[int, RunResult] = {}
    for models in groups.values():
        if len(models) >= _MIN_GROUP_SIZE:
            with suppress(RuntimeError, Declined):
                results |= _run_merged(models, requests, create_session)
    return [results.get(index) for index in range(len(requests))]


def _parse_mergeable_model(request: RunRequest, has_float16: bool) -> onnx.ModelProto | None:
    """None if merging could change the result, or if the model would probably make its group fail."""
    feeds = request.feeds.values()
    if request.optimize or len(request.model) + sum(x.nbytes for x in feeds) > _MAX_REQUEST_BYTES:
        return None
    model = onnx.load_from_string(request.model)
    graph = model.graph
    if not all(x.size for x in feeds) or any(0 in tensor.dims for tensor in graph.initializer):
        return None
    if any(
        node.op_type == "Constant" or any(each.HasField("g") for each in node.attribute)
        for node in graph.node
    ):
        return None
    if not has_float16 and any(
        value.type.tensor_type.elem_type == TensorProto.FLOAT16 for value in graph.input
    ):
        return None
    return model


def _run_merged(
    models: dict[int, onnx.ModelProto],
    requests: Sequence[RunRequest],
    create_session: Callable[[bytes], Session],
) -> dict[int, RunResult]:
    first = next(iter(models.values()))
    merged = onnx.ModelProto(ir_version=first.ir_version, opset_import=first.opset_import)
    original_nodes: dict[str, tuple[int, PlacedNode]] = {}  # by the node's name in `merged`
    for index, model in models.items():
        for node_index, node in enumerate(model.graph.node):
            original_nodes[f"{index}/{node_index}"] = index, PlacedNode(node.op_type, node.name)
            node.name = f"{index}/{node_index}"
        _prefix_value_names(model.graph, f"{index}/")
        merged.graph.MergeFrom(model.graph)
    feeds = {f"{index}/{name}": x for index in models for name, x in requests[index].feeds.items()}
    with closing(create_session(merged.SerializeToString())) as session:
        cpu_nodes = defaultdict(list)
        for placed in session.cpu_nodes:
            if placed.name not in original_nodes:  # the runtime made it, by inlining a function
                return {}
            index, original = original_nodes[placed.name]
            cpu_nodes[index].append(original)
        outputs = iter(session.run(feeds) if len(session.cpu_nodes) < len(original_nodes) else ())
    return {
        index: RunResult(list(islice(outputs, len(model.graph.output))), cpu_nodes[index])
        for index, model in models.items()
    }


def _prefix_value_names(graph: onnx.GraphProto, prefix: str) -> None:
    """Symbolic dimensions get the prefix too, because the runtime takes equal names for equal sizes."""
    for node in graph.node:
        node.input[:] = [name and prefix + name for name in node.input]
        node.output[:] = [name and prefix + name for name in node.output]
    for tensor in graph.initializer:
        tensor.name = prefix + tensor.name
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = prefix + value.name
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param:
                dimension.dim_param = prefix + dimension.dim_param
