"""Models that define functions of their own, or keep their weights in other files."""

import tracemalloc

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from onnx.external_data_helper import set_external_data

from onnx_wgsl import Session, device
from onnx_wgsl.errors import InvalidInput

WEIGHT = np.float32([10, 20, 30])
FEEDS = {"x": np.float32([1, 2, 3])}


def test_local_functions_nest_and_pass_on_attributes():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "local": 1]>
        main (float[3] x) => (float[3] y, float[3] z) {
            y = local.Twice <factor = 3.0> (x)
            z = local.Scale (x)
        }
        <domain: "local", opset_import: ["local": 1]>
        Twice <factor> (a) => (c) {
            b = local.Scale <by: float = @factor> (a)
            c = local.Scale <by: float = @factor> (b)
        }
        <domain: "local", opset_import: ["": 21]>
        Scale <by: float = 0.5> (a) => (b) {
            k = Constant <value_float: float = @by> ()
            b = Mul (a, k)
        }
    """)
    assert [y.tolist() for y in Session(model).run(FEEDS)] == [[9, 18, 27], [0.5, 1, 1.5]]


def make_external_data_model(location, *, length=WEIGHT.nbytes):
    """The weight belongs to a branch, and starts four bytes into the file."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        main (float[3] x) => (float[3] y) <bool c = {1}> {
            y = If (c) <
                then_branch = added () => (float[3] a) { a = Add (x, w) },
                else_branch = kept () => (float[3] b) { b = Identity (x) }
            >
        }
    """)
    weight = numpy_helper.from_array(WEIGHT, "w")
    set_external_data(weight, str(location), offset=4, length=length)
    weight.ClearField("raw_data")
    model.graph.node[0].attribute[0].g.initializer.append(weight)
    return model


@pytest.fixture
def directory(tmp_path):
    """The weight file exists both inside and outside it."""
    (tmp_path / "model" / "data").mkdir(parents=True)
    for path in ("outside.bin", "model/data/inside.bin"):
        (tmp_path / path).write_bytes(bytes(4) + WEIGHT.tobytes())
    return tmp_path / "model"


def save_and_open(model, directory):
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    return Session(directory / "model.onnx")


def test_external_data_is_read_from_the_models_directory(directory):
    assert save_and_open(make_external_data_model("data/inside.bin"), directory).run(FEEDS)[0].tolist() == [
        11,
        22,
        33,
    ]


@pytest.mark.parametrize(
    "location",
    ["../outside.bin", "data/../../outside.bin", "{parent}/outside.bin", "link.bin", "up/outside.bin"],
)
def test_external_data_cannot_come_from_outside_the_directory(directory, location):
    (directory / "link.bin").symlink_to(directory.parent / "outside.bin")
    (directory / "up").symlink_to(directory.parent)
    with pytest.raises(InvalidInput, match="cannot read 'w'"):
        save_and_open(make_external_data_model(location.format(parent=directory.parent)), directory)


@pytest.mark.parametrize(("location", "length"), [("data/missing.bin", 12), ("data/inside.bin", 400)])
def test_missing_or_short_external_data_is_rejected(directory, location, length):
    with pytest.raises(InvalidInput, match="cannot read 'w'"):
        save_and_open(make_external_data_model(location, length=length), directory)


def test_a_model_without_a_directory_does_not_read_the_working_directory(directory, monkeypatch):
    monkeypatch.chdir(directory.parent)
    with pytest.raises(InvalidInput, match="by its path"):
        Session(make_external_data_model("outside.bin"))


def build_weights_model(weights):
    """Each output is one of `weights`, transposed."""
    initializers = [numpy_helper.from_array(x, f"w{index}") for index, x in enumerate(weights)]
    nodes = [helper.make_node("Transpose", [x.name], [f"{x.name}_transposed"]) for x in initializers]
    outputs = [onnx.ValueInfoProto(name=node.output[0]) for node in nodes]
    return helper.make_model(helper.make_graph(nodes, "weights", [], outputs, initializers))


@pytest.mark.parametrize("is_external", [False, True])
def test_large_weights_are_read_one_at_a_time(tmp_path, monkeypatch, is_external):
    monkeypatch.setattr(device, "_MAX_STAGED_BYTES", 100_000)
    values = np.random.default_rng(0).integers(0, 8, (301, 499))
    weights = [(values + index).astype(np.float32) for index in range(16)]
    weights += [values.astype(dtype) for dtype in ("float16", "bfloat16", "int4", "bool")] + [WEIGHT]
    path, gpu = tmp_path / "model.onnx", device.Device(poison=True)
    onnx.save(build_weights_model(weights), path, save_as_external_data=is_external, location="data")
    Session(build_weights_model([WEIGHT]), device=gpu).run({})  # imports the operators
    tracemalloc.start()
    session = Session(path, device=gpu)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    for file in tmp_path.iterdir():
        file.unlink()
    assert peak_bytes < 4 * weights[0].nbytes
    for actual, weight in zip(session.run({}), weights, strict=True):
        np.testing.assert_array_equal(actual, weight.T, strict=True)


@pytest.mark.parametrize("length", [70_000, -1])
def test_a_truncated_model_file_is_rejected(tmp_path, length):
    contents = build_weights_model([np.zeros(20_000, np.float32)]).SerializeToString()
    (tmp_path / "model.onnx").write_bytes(contents[:length])
    with pytest.raises(DecodeError, match="truncated"):
        Session(tmp_path / "model.onnx")
