"""An `onnx.backend` module that is ONNX Runtime's CPU, with the bugs of `BUGS[$PLANTED_BUGS]` planted in it.

A bug is a predicate on a node's inputs and attributes. Where it holds, the first output is wrong.
"""

import os
import zlib

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def has_bad_channels(x, w, *rest, **attributes):
    return w.shape[1] % 3 == 0


# For each operator, each bug's true conditions and its predicate.
INDEPENDENT_BUGS = {
    "Conv": {
        ("W.shape[1] % 3 == 0",): has_bad_channels,
        ("max(dilations) > 1",): lambda *_, dilations=(1,), **__: max(dilations) > 1,
        ("B is given", "group > 1"): lambda x, w, b=None, group=1, **_: b is not None and group > 1,
    },
    "Slice": {
        ("min(steps) < -1",): lambda *inputs, **_: len(inputs) > 4 and inputs[4].min() < -1,
        ("data.rank > 4",): lambda data, *_, **__: data.ndim > 4,
        ("data.dtype == 'float16'",): lambda data, *_, **__: data.dtype == np.float16,
    },
    "MatMul": {
        ("A.shape[-1] % 4 == 3",): lambda a, b: a.shape[-1] % 4 == 3,
        ("A.rank > B.rank",): lambda a, b: a.ndim > b.ndim,
        ("B.shape[-1] > 16",): lambda a, b: b.shape[-1] > 16,
    },
    "Concat": {
        ("len(inputs) > 4",): lambda *inputs, axis: len(inputs) > 4,
        ("min(inputs[*].size) == 0",): lambda *inputs, axis: any(x.size == 0 for x in inputs),
        ("axis < -1",): lambda *inputs, axis: axis < -1,
    },
    "Gather": {
        ("indices.rank == 0",): lambda data, indices, axis=0: indices.ndim == 0,
        ("axis > 0", "indices.dtype == 'int32'"): lambda _, indices, axis=0: (
            axis > 0 and indices.dtype == np.int32
        ),
        ("data.shape[axis] % 4 == 0",): lambda data, _, axis=0: data.shape[axis] % 4 == 0,
    },
    "AveragePool": {
        ("ceil_mode == 1",): lambda x, ceil_mode=0, **_: ceil_mode == 1,
        ("auto_pad == 'SAME_LOWER'",): lambda x, auto_pad=b"", **_: auto_pad == b"SAME_LOWER",
        ("kernel_shape[-1] > X.shape[-1]",): lambda x, kernel_shape, **_: kernel_shape[-1] > x.shape[-1],
    },
}
BUGS = {
    "independent": {op: list(bugs.values()) for op, bugs in INDEPENDENT_BUGS.items()},
    "channels": {"Conv": [has_bad_channels], "FusedConv": [has_bad_channels]},
    "variants": {
        "Conv": [lambda x, w, b=None, group=1, **_: b is not None and group > 1],
        "FusedConv": [lambda *inputs, **_: len(inputs) > 3],
    },
    "masked": {
        "Conv": [
            lambda x, w, *_, pads=(0,), **__: max(pads) > 0 and zlib.crc32(x.tobytes()) % 3 == 0,
            lambda x, w, *_, **__: w.shape[1] in (6, 9) and w.shape[0] % 4 == 0,
        ]
    },
    "widened": {
        "Conv": [
            lambda x, w, *_, strides=(1,), **__: (
                x.ndim == 3 and max(strides) > 1 and w.shape[-1] > 1 and zlib.crc32(x.tobytes()) % 3 > 0
            ),
            lambda x, w, *_, group=1, **__: x.ndim == 4 and len(x) > 1 and group == 1,
        ]
    },
    "large": {
        "Neg": [lambda x: x.itemsize == 2 and zlib.crc32(x.tobytes()) % 3 == 0, lambda x: x.size > 2_000_000]
    },
    "dilated": {
        "MaxPool": [
            lambda x, kernel_shape, dilations=(), **_: any(min(p) > 1 for p in zip(kernel_shape, dilations))
        ]
    },
    "end pads": {"Conv": [lambda *_, pads=(0, 0), **__: any(pads) and not any(pads[: len(pads) // 2])]},
    "subtle": {"Softmax": [lambda x, **_: x.ndim > 2]},
    "odd channels": {"Conv": [lambda x, w, **_: w.shape[1] in (6, 9, 15, 18, 21)]},
    "rare sibling": {
        op: [lambda x, *_, noop_with_empty_axes=0, **__: noop_with_empty_axes]
        for op in ("ReduceL1", "ReduceL2")
    },
    "global pool": {op: [lambda x, **_: x.shape[1] == 3] for op in ("AveragePool", "GlobalAveragePool")},
    "optional argument": {
        "Gemm": [
            lambda a, *_, **__: a.shape[0] > 1 and zlib.crc32(a.tobytes()) % 3 == 0,
            lambda a, b, c=None, **_: c is not None and zlib.crc32(a.tobytes()) % 5 > 0,
        ]
    },
    "long sequences": {
        op: [lambda x, *_, **__: x.shape[1] > 31] for op in ("MultiHeadAttention", "GroupQueryAttention")
    },
    "small alpha": {"LeakyRelu": [lambda x, alpha=0.01: alpha < 1e-3]},
    "empty name": {"Conv": [lambda *inputs, **_: inputs[-1] is None]},
    "matrix": {"BatchNormalization": [lambda x, *_, **__: x.ndim == 2 and x.shape[1] % 2 == 0]},
    "long rows": {"Neg": [lambda x: x.size > 40]},
    "transpose": {"Transpose": [lambda x, perm=(), **_: x.ndim > 2]},
    "thresholds": {"Abs": [lambda x: x.ndim > 3], "Neg": [lambda x: x.ndim > 1]},
    "intermittent": {"Neg": [lambda x: x.ndim > 2 and zlib.crc32(x.tobytes()) % 2 == 0]},
}


def corrupt(output):
    if os.environ["PLANTED_BUGS"] == "subtle":  # float16 rounds the error away
        return np.asarray(output.astype(np.float64) * 1.0002, output.dtype)
    return np.asarray(~output if output.dtype == bool else np.where(np.abs(output) > 9, 0, 100), output.dtype)


class Prepared:
    def __init__(self, model):
        graph = model.graph
        self.nodes, self.output_count = list(graph.node), len(graph.output)
        self.constants = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        self.feed_names = [x.name for x in graph.input]
        exposed = onnx.ModelProto.FromString(model.SerializeToString())
        hidden = {name for node in graph.node for name in node.output if name} - {
            x.name for x in graph.output
        }
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(hidden))
        self.output_names = [x.name for x in exposed.graph.output]
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        try:
            self.session = onnxruntime.InferenceSession(exposed.SerializeToString(), options)
        except Exception as error:
            raise NotImplementedError(str(error)) from None

    def run(self, inputs):
        feeds = dict(zip(self.feed_names, inputs))
        outputs = self.session.run(None, feeds)
        tensors = {**feeds, **self.constants, **dict(zip(self.output_names, outputs))}
        for node in self.nodes:
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            bugs = BUGS[os.environ["PLANTED_BUGS"]].get(node.op_type, ())
            if any(bug(*map(tensors.get, node.input), **attributes) for bug in bugs):
                return [corrupt(outputs[0]), *outputs[1 : self.output_count]]
        return outputs[: self.output_count]


def prepare(model):
    if any(x.type.tensor_type.elem_type >= onnx.TensorProto.BFLOAT16 for x in model.graph.input):
        raise NotImplementedError("NumPy cannot feed this type")
    return Prepared(model)
