"""Computes one node with ONNX Runtime's CPU kernel, in float32 wherever the model has float16."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto

from conformance.core.case import Case, Node
from conformance.core.dtypes import DTYPE_NAMES, FLOAT16, FLOAT32, DType
from conformance.models.graph import Model, ModelNode
from conformance.models.tensors import OBJECT, get_packed_bit_count
from conformance.operators.interpreter import evaluate_case
from conformance.oracle.cpu import NoOutput, find_known_cpu_fault, open_cpu_session, run_on_cpu
from conformance.processes.launching import get_core_count

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_PRECISION_ATTRIBUTES = ("precision", "softmax_precision", "stash_type")
_THREADED_OPERATORS = ("MatMul", "Gemm", "Conv", "Attention")
_MAX_THREAD_COUNT = 8
_MIN_CAST_KERNEL_ELEMENTS = 4096  # from here on, ONNX Runtime converts float16 faster than NumPy
_MAX_RETAINED_BYTES = 256 << 20
_retained_bytes: "WeakKeyDictionary[CpuKernel, int]" = WeakKeyDictionary()
_float16_outputs: dict[Any, Sequence[bool]] = {}
_sessions: dict[Any, Any] = {}  # by operator, attributes and input types: shapes are dynamic


def get_dtype(value: Any) -> DType:
    return value.dtype if isinstance(value, np.ndarray) else OBJECT


def promote_array(value: Any) -> Any:
    if get_dtype(value) != FLOAT16:
        return value
    if value.size < _MIN_CAST_KERNEL_ELEMENTS:
        return value.astype(FLOAT32)
    return _get_cast_session().run(None, {"input_0": value})[0]


@cache
def _get_cast_session() -> Any:
    case = Case.single("Cast", [np.zeros(1, FLOAT16)], {"to": TensorProto.FLOAT}, declared="none")
    return _create_session(case)


class CpuKernel:
    def __init__(self, model: Model, model_node: ModelNode) -> None:
        node, opsets = model_node.node, model.opsets
        domains = ("", node.domain, *(inner.node.domain for inner in model_node.iter_nested_nodes()))
        self.opsets = {domain: opsets.get(domain, 1) for domain in domains}
        self.is_promoted = not model_node.bodies and node.op != "BitCast"
        self.input_keys = model_node.reads if model_node.bodies else tuple(filter(None, node.inputs))
        if not model_node.bodies:  # a body reads outer tensors by their keys
            node = replace(
                node,
                inputs=tuple(key and f"input_{index}" for index, key in enumerate(node.inputs)),
                outputs=tuple(key and f"output_{index}" for index, key in enumerate(node.outputs)),
            )
        self.identity = node.to_proto().SerializeToString(), *self.opsets.values()
        self._original, self._node = node, replace(node, attributes=_promote_attributes(node.attributes))
        self._input_names = model_node.reads if model_node.bodies else tuple(filter(None, node.inputs))
        self._output_names = tuple(filter(None, node.outputs))
        # ONNX Runtime cannot be fed 4-bit tensors, and MatMulNBits is fast only with weights that it has prepacked.
        self._constant_names = frozenset(
            name
            for position, (name, key) in enumerate(zip(self._input_names, self.input_keys))
            if key in model.weights
            and key not in model.inputs
            and (get_packed_bit_count(model.weights[key].dtype) or (node.op == "MatMulNBits" and position))
        )
        self._packed_session: Any = None

    def compute_outputs(self, inputs: Sequence[Any]) -> Sequence[Any] | NoOutput:
        """`inputs` follow `input_keys`. The operator's definition replaces a missing or faulty CPU kernel."""
        dtypes = tuple(map(get_dtype, inputs))
        if not all(dtype in DTYPE_NAMES for dtype in dtypes):
            return self._evaluate_with_onnx(dict(zip(self._input_names, inputs)))
        case = self._make_case(self._node, inputs)
        if not find_known_cpu_fault(case):
            with suppress(Exception):  # `run_on_cpu` repeats the error and classifies it
                return self._get_session(case, dtypes).run(None, case.feeds)
        outputs = run_on_cpu(replace(case, declared="static"))
        if isinstance(outputs, NoOutput):
            with suppress(Exception):
                return [output.to_array() for output in evaluate_case(case)]
        return outputs

    def release_weights(self) -> None:
        """Call it after each node. The sessions that hold weights stay open up to a total size."""
        if self._packed_session is not None and self not in _retained_bytes:
            self._packed_session = None

    def _make_case(self, node: Node, inputs: Sequence[Any]) -> Case:
        feeds = dict(zip(self._input_names, inputs))
        return Case(
            node.op,
            (node,),
            feeds,
            self._output_names,
            self.opsets,
            constants=self._constant_names,
            declared="none",
        )

    def _get_session(self, case: Case, dtypes: tuple[DType, ...]) -> Any:
        if not case.constants:
            if (key := (self.identity, dtypes)) not in _sessions:
                _sessions[key] = _create_session(case)
            return _sessions[key]
        if self._packed_session is None:
            byte_count = sum(case.inputs[name].nbytes for name in case.constants)
            self._packed_session = open_cpu_session(case.serialized)
            if sum(_retained_bytes.values()) + byte_count <= _MAX_RETAINED_BYTES:
                _retained_bytes[self] = byte_count
        return self._packed_session

    def _evaluate_with_onnx(self, feeds: dict[str, Any]) -> Sequence[Any] | NoOutput:
        """For strings, sequences and the element types that a case cannot hold."""
        from onnx.reference import ReferenceEvaluator

        inputs, outputs = ([ValueInfoProto(name=n) for n in names] for names in (feeds, self._output_names))
        try:
            graph = GraphProto(node=[self._node.to_proto()], input=inputs, output=outputs)
            results = ReferenceEvaluator(graph, opsets=self.opsets).run(None, feeds)
        except Exception as error:
            return NoOutput(str(error))
        return [np.asarray(result) if isinstance(result, np.generic) else result for result in results]

    def infer_float16_outputs(self, input_dtypes: tuple[DType, ...]) -> Sequence[bool]:
        """For each output, whether the model has float16 where the CPU gives float32."""
        attributes = self._original.attributes
        requested_type = next(filter(None, map(attributes.get, _TYPE_ATTRIBUTES)), None)
        is_requested = requested_type == TensorProto.FLOAT16 or get_dtype(attributes.get("value")) == FLOAT16
        if not self.is_promoted or requested_type or FLOAT16 not in input_dtypes:
            return [self.is_promoted and is_requested] * len(self._output_names)
        if (key := (self.identity, input_dtypes)) not in _float16_outputs:
            _float16_outputs[key] = self._query_float16_outputs(input_dtypes)
        return _float16_outputs[key]

    def _query_float16_outputs(self, input_dtypes: Sequence[DType]) -> Sequence[bool]:
        """By ONNX Runtime's type inference; where that fails, an output has the type of the first float input."""
        try:
            case = self._make_case(self._original, [np.zeros(0, dtype) for dtype in input_dtypes])
            session = open_cpu_session(replace(case, constants=frozenset()).serialized)
            return [output.type == "tensor(float16)" for output in session.get_outputs()]
        except Exception:
            first_dtype = next(dtype for dtype in input_dtypes if dtype in (FLOAT16, FLOAT32))
            return [first_dtype == FLOAT16] * len(self._output_names)


def _promote_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    promoted = {name: promote_array(value) for name, value in attributes.items() if name != "accuracy_level"}
    for name in (*_TYPE_ATTRIBUTES, *_PRECISION_ATTRIBUTES):
        if promoted.get(name) == TensorProto.FLOAT16:
            promoted[name] = int(TensorProto.FLOAT)
    return promoted


def _create_session(case: Case) -> Any:
    is_threaded = any(word in case.nodes[0].op for word in _THREADED_OPERATORS)
    return open_cpu_session(
        case.serialized, thread_count=min(get_core_count(), _MAX_THREAD_COUNT) if is_threaded else 1
    )
