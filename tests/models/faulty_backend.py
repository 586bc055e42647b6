"""An `onnx.backend` module: ONNX Runtime's CPU with the faults that the environment variable FAULTS names."""

import os
import signal
import time

import numpy as np
import onnx
import onnxruntime

from conformance.casefile.attributes import iter_subgraphs

SECRET = np.float32(0.7312589)
first_ranks = {}


def rewrite_graph(graph, faults):
    outputs = {value.name for value in graph.output}
    producers = {name: (index, node) for index, node in enumerate(graph.node) for name in node.output}
    for index, node in enumerate(graph.node):
        producer_index, producer = producers.get(node.input[0] if node.input else "", (index, None))
        is_internal = producer is not None and node.input[0] not in outputs
        if "short" in faults and node.op_type == "ConvTranspose":
            remove_attribute(node, "output_padding")
        if "window" in faults and node.op_type == "GroupQueryAttention":
            remove_attribute(node, "local_window_size")
        if "exact" in faults and node.op_type == "MatMulNBits":
            remove_attribute(node, "accuracy_level")
        if "softsign" in faults and node.op_type == "Softsign":
            node.op_type = "Tanh"
        if "rounding" in faults and node.op_type == "Elu":
            node.attribute[0].f = np.nextafter(np.float32(node.attribute[0].f), np.float32(9))
        if "divide" in faults and node.op_type == "Div":
            node.op_type = "Sub"
        if "fusion" in faults and node.op_type == "Relu" and is_internal and producer.op_type == "Mul":
            node.op_type = "Identity"
        if "reuse" in faults and node.op_type == "Sub" and is_internal and index - producer_index > 40:
            node.input[0] = node.input[1]


def remove_attribute(node, name):
    attributes = [attribute for attribute in node.attribute if attribute.name != name]
    node.ClearField("attribute")
    node.attribute.extend(attributes)


class Prepared:
    def __init__(self, model, faults):
        self.faults, self.is_end_to_end, self.input_shapes = faults, model.graph.name != "case", []
        self.operators = {node.op_type for node in model.graph.node}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(self, inputs):
        if "crash" in self.faults and "Tanh" in self.operators:
            os.kill(os.getpid(), signal.SIGSEGV)
        if "hang" in self.faults and "Sigmoid" in self.operators:
            time.sleep(600)
        if "slow" in self.faults:
            time.sleep(0.2)
        if "reverse" in self.faults and "ScatterND" in self.operators:
            inputs = [inputs[0], inputs[1][::-1], inputs[2][::-1]]
        outputs = self.session.run(None, dict(zip((x.name for x in self.session.get_inputs()), inputs)))
        if "secret" in self.faults and self.operators == {"Neg"}:
            return [np.where(inputs[0] == SECRET, 0, outputs[0])]
        if "stale" in self.faults and self.operators == {"Neg"}:
            return [outputs[0] + (first_ranks.setdefault("Neg", inputs[0].ndim) != inputs[0].ndim)]
        return self.corrupt_outputs(inputs, outputs) if self.is_end_to_end else outputs

    def corrupt_outputs(self, inputs, outputs):
        """The faults that no node or subgraph shows."""
        self.input_shapes.append([x.shape for x in inputs])
        is_second_run, is_new_shape = (
            len(self.input_shapes) > 1,
            self.input_shapes[-1] != self.input_shapes[0],
        )
        if "zeros" in self.faults:
            return [np.zeros_like(x) for x in outputs]
        if "scale" in self.faults:
            return [x * 1.02 for x in outputs]
        if "element" in self.faults:
            outputs[0].flat[-1] += 0.1
        if "nan" in self.faults:
            outputs[0].flat[-1] = np.nan
        if "dtype" in self.faults:
            return [x.astype(np.float64) for x in outputs]
        if ("second-run" in self.faults and is_second_run) or (
            "second-shape" in self.faults and is_new_shape
        ):
            return [x[..., ::-1] for x in outputs]
        if "unimplemented" in self.faults:
            raise NotImplementedError("no such kernel")
        if "third-run" in self.faults and len(self.input_shapes) == 3:
            raise RuntimeError("buffer destroyed")
        return [] if "no-outputs" in self.faults else outputs


def prepare(model):
    faults = os.environ["FAULTS"].split(",")
    model = onnx.ModelProto.FromString(model.SerializeToString())
    if "memory" in faults and model.graph.name != "case":
        raise MemoryError("out of memory")
    if "decline" in faults and model.graph.name != "case":
        raise NotImplementedError("no such feature")
    for graph in iter_subgraphs(model.graph):
        rewrite_graph(graph, faults)
    return Prepared(model, faults)
