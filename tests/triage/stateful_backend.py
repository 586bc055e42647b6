"""An `onnx.backend` module whose Neg has two bugs that need earlier cases.

Every matrix after the first gets wrong values, as from a stale shader. After any output of minus infinity,
tensors of a higher rank get NaN, as from stale memory.
"""

import numpy as np
import onnxruntime

has_run_matrix = has_infinity = False


class Prepared:
    def __init__(self, model):
        self.session = onnxruntime.InferenceSession(model.SerializeToString())
        self.feed_names = [x.name for x in model.graph.input]
        self.is_negation = [node.op_type for node in model.graph.node] == ["Neg"]

    def run(self, inputs):
        global has_run_matrix, has_infinity
        y, *others = self.session.run(None, dict(zip(self.feed_names, inputs)))
        if self.is_negation and y.dtype == np.float32:
            if y.ndim == 2:
                y, has_run_matrix = y + np.float32(100 * has_run_matrix), True
            elif y.ndim > 2 and has_infinity:
                y = np.full_like(y, np.nan)
        has_infinity |= not self.is_negation and bool(np.any(y == -np.inf))
        return [y, *others]


prepare = Prepared
