"""Builds models from ONNX's text syntax, and reads model reports."""

import numpy as np
import onnx
from onnx import numpy_helper

from conformance.core.verdicts import DIVERGENCES

FAULTY_TARGET = "backend:faulty_backend"


def parse_model(text, opset=19, **weights):
    """A node is named after its first output."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(header + text)
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def save_model(directory, text, opset=19, **weights):
    directory.mkdir(parents=True, exist_ok=True)
    onnx.save(parse_model(text, opset, **weights), directory / "model.onnx")
    return directory / "model.onnx"


def make_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def make_chain(length, first_input):
    """Nodes from `first_input` to `v{length}`."""
    inputs = [first_input, *(f"v{index}" for index in range(1, length))]
    return "\n".join(
        f"v{index + 1} = {'Cos' if index % 2 else 'Neg'} ({x})" for index, x in enumerate(inputs)
    )


def list_divergences(report):
    return [finding for finding in report.findings if finding.verdict in DIVERGENCES]


def get_failing_nodes(report):
    return {name: finding.verdict for finding in list_divergences(report) for name in finding.model_nodes}
