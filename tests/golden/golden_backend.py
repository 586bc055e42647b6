"""An `onnx.backend` module: ONNX Runtime's CPU with the defects that the files in `data/` were recorded on."""

import numpy as np
import onnxruntime

first_ranks = {}


class Prepared:
    def __init__(self, model, mode):
        self.operators, self.mode = [node.op_type for node in model.graph.node], mode
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(self, inputs):
        if self.mode == "throw" and self.operators != ["Neg"]:
            raise RuntimeError("kernel 'k7' failed on float32 [2, 3]")
        outputs = self.session.run(None, dict(zip((x.name for x in self.session.get_inputs()), inputs)))
        if self.mode == "wrong" and self.is_defective(inputs[0]):
            return [output + 1 for output in outputs]
        return outputs

    def is_defective(self, x):
        match self.operators:
            case ["Abs"]:
                return x.size > 5000 and np.unique(x).size > 5000
            case ["Floor"]:
                return x.size > 4096 and x.flat[4096] == 7
            case ["Ceil"]:
                return first_ranks.setdefault("Ceil", x.ndim) != x.ndim
        return self.operators in (["Mul", "Relu"], ["Softsign"])


def prepare(model, mode="wrong"):
    return Prepared(model, mode)
