"""An `onnx.backend` module that misbehaves as the variable BACKEND_FAULT says, and is otherwise ONNX Runtime's CPU."""

import os
import signal
import time

import onnxruntime

first_rank, first_unary = {}, {}


class PreparedModel:
    def __init__(self, model):
        self.session = onnxruntime.InferenceSession(model.SerializeToString())
        self.op = model.graph.node[0].op_type

    def run(self, inputs):
        fault, rank = os.environ["BACKEND_FAULT"], inputs[0].ndim
        if fault == "crash" and rank >= 3:
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "hang" and inputs[0].shape == (3,):
            time.sleep(600)
        if fault == "slow":
            time.sleep(0.05)
        outputs = self.session.run(None, dict(zip((x.name for x in self.session.get_inputs()), inputs)))
        if fault == "stale" and first_rank.setdefault(self.op, rank) != rank:
            return [output + 1 for output in outputs]
        if fault == "shared" and self.op != "Add" and first_unary.setdefault("op", self.op) != self.op:
            return [output + 1 for output in outputs]
        return outputs


def prepare(model):
    if len(model.graph.node) > 1 or model.graph.input[0].type.tensor_type.elem_type != 1:
        raise NotImplementedError("one float32 node only")
    return PreparedModel(model)
