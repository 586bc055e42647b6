"""An `onnx.backend` module for Neg and Abs, with the bugs that the environment variable BUGS names."""

import os

import numpy as np

PREDICATES = {
    "rank-3": lambda x: x.ndim >= 3,
    "scalar": lambda x: x.ndim == 0,
    "always": lambda x: True,
}


class Prepared:
    def __init__(self, model):
        (self.node,) = model.graph.node

    def run(self, inputs):
        (x,) = inputs
        if self.node.op_type == "Abs":
            return [np.abs(x)]
        is_wrong = any(PREDICATES[name](x) for name in os.environ.get("BUGS", "").split())
        return [np.full_like(x, 42) if is_wrong else -x]


def is_compatible(model):
    return len(model.graph.node) == 1 and len(model.graph.input) == 1


def prepare(model):
    return Prepared(model)
