"""Logic that all builds of ONNX Runtime share: error classification and node placement."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from conformance.casefile.attributes import iter_stored_tensors, iter_subgraphs
from conformance.core.case import Case, Node
from conformance.targets.protocol import Declined, PlacedNode, Session

CPU_PROVIDER = "CPUExecutionProvider"
OPTION_PREFIX = "ep.webgpuexecutionprovider."
CANARY = Case.single("Neg", [np.array([1, 2], np.float32)], opset=13)  # every target runs it on the GPU
# No WebGPU provider has a kernel for Det.
CPU_CANARY = Case.single("Det", [np.eye(2, dtype=np.float32)], opset=13)
_MIXED_PLACEMENT_CANARY = Case(
    "placement",
    (Node("Neg", ("x",), ("y",)), Node("Det", ("y",), ("z",))),
    {"x": np.eye(2, dtype=np.float32)},
    ("z",),
    {"": 13},
)

_MAX_MESSAGE_LENGTH = 600
_BOILERPLATE = re.compile(
    r"""
      \[ONNXRuntimeError\]\ :\ \d+\ :\ \w+\ :
    | (Can't\ create\ a\ session|failed\ to\ call\ OrtRun\(\))\.
      \ (ERROR_CODE:\ \d+,\ ERROR_MESSAGE:|error\ code\ =\ \d+\.)
    | WebGPU\ error\ scope\ failed\.\ type=\d+\.
    | Exception\ during\ initialization:
    | \S+\.(cc|h|cpp):\d+\ (   # a source location, then the function's signature or name
          [^()\n]*onnxruntime::[^()\n]*\((\([^()]*\)|[^()])*\)
          (\ const)?(::<lambda\([^()]*\)>)?(\ \[[^\]]*=.*?\](?=\ ))?
        | [\w~]+(\(\))?(?=\ )
      )
    | !node_provider_type\S+\ was\ false\.
    | ONNX\ Runtime\ only\ \*guarantees.*(?=Current\ official)
    | Non-zero\ status\ code\ returned\ while\ running
    | \ node\.\ Name:'.*?'\ Status\ Message(?=:)
    """,
    re.VERBOSE,
)


class LoadError(RuntimeError):
    """Session creation failed, and nothing shows that the WebGPU provider had taken a node."""


def simplify_message(message: str) -> str:
    """Removes status codes, source paths and C++ signatures."""
    return (" ".join(_BOILERPLATE.sub("", message).split()) or message)[:_MAX_MESSAGE_LENGTH]


def load_session(
    create_session: Callable[[bool, bool], Session], optimize: bool, check_features: Callable[[], None]
) -> Session:
    """Calls `create_session(optimize, use_cpu)`, and classifies a `LoadError` by loading the model in other ways.

    A model is declined only if the build cannot load it at all. If its CPU provider loads the model, then the
    WebGPU provider failed where it should have fallen back, which is an error.
    """

    def can_load(use_cpu: bool) -> bool:
        try:
            create_session(False, use_cpu).close()
        except RuntimeError:
            return False
        return True

    try:
        return create_session(optimize, False)
    except RuntimeError as error:
        check_features()
        if not isinstance(error, LoadError):
            raise
        message = str(error)
    if optimize and can_load(use_cpu=False):
        raise RuntimeError(f"only with graph optimisation on: {message}")
    raise (RuntimeError if can_load(use_cpu=True) else Declined)(message)


def parse_model(model: bytes | Path) -> onnx.ModelProto:
    """Does not read external data."""
    return onnx.load_from_string(model if isinstance(model, bytes) else model.read_bytes())


def uses_float16(model: bytes | Path) -> bool:
    graph = parse_model(model).graph
    element_types = {value.type.tensor_type.elem_type for value in graph.input}
    element_types.update(tensor.data_type for tensor in iter_stored_tensors(graph))
    element_types.update(
        attribute.i
        for subgraph in iter_subgraphs(graph)
        for node in subgraph.node
        for attribute in node.attribute
        if attribute.name in ("to", "dtype", "output_dtype")
    )
    return TensorProto.FLOAT16 in element_types


def is_foldable(model: bytes) -> bool:
    """Whether constant folding may leave no node, because no output depends on the elements of an input."""
    graph = parse_model(model).graph
    variable_names = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    computed_names: set[str] = set()
    for node in graph.node:
        ignores_elements = node.op_type in ("Shape", "Size") or node.op_type.endswith("Like")
        if not ignores_elements and not variable_names.isdisjoint(node.input):
            variable_names.update(filter(None, node.output))
            computed_names.update(node.output)
    return computed_names.isdisjoint(value.name for value in graph.output)


def filter_cpu_nodes(
    cpu_nodes: Iterable[PlacedNode], has_gpu_nodes: bool, model: bytes | Path
) -> list[PlacedNode]:
    """Omits the copies and casts that the runtime inserts. A graph that was constant-folded ran on the CPU."""
    nodes = [
        node
        for node in cpu_nodes
        if not node.op.startswith("Memcpy") and not node.name.startswith("InsertedPrecisionFreeCast_")
    ]
    if nodes or has_gpu_nodes:
        return nodes
    return [PlacedNode(node.op_type, node.name) for node in parse_model(model).graph.node]


def is_placement_reported(canary_session: Session, load: Callable[[bytes], Session]) -> bool:
    """Whether the runtime reports both a graph that is all on the GPU, and a node that is on the CPU."""
    mixed_session = load(_MIXED_PLACEMENT_CANARY.serialized)
    cpu_operators = [node.op for node in mixed_session.cpu_nodes]
    mixed_session.close()
    return not canary_session.cpu_nodes and cpu_operators == ["Det"]


def is_canary_correct(session: Session) -> bool:
    """Runs a session of `CANARY`."""
    return np.array_equal(session.run(CANARY.feeds)[0], -CANARY.inputs["input_0"])
