"""Model files, external data, and inputs that are supplied or synthetic."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from small_models import make_normal, parse_model, save_model

import conformance
from conformance import UserError
from conformance.core.dtypes import INT4
from conformance.models.inputs import load_user_inputs
from conformance.models.loading import load_model
from conformance.models.runs import RunPlanner
from conformance.models.settings import ModelSettings

PRODUCT = "g (float[n, 30] x) => (float[n, 30] y) { y = MatMul (x, w) }"
DECODER = """g (
    int64[batch_size, sequence_length] input_ids, int64[batch_size, total_sequence_length] attention_mask,
    int64[batch_size, sequence_length] position_ids, bool[1] use_cache_branch,
    float16[batch_size, 2, past_sequence_length, 4] past_key
) => (float[batch_size, sequence_length, 3] y) { ids = Cast <to = 6> (input_ids)  y = Gather (table, ids) }"""


def make_first_inputs(path, **options):
    model = load_model(path, path.parent)
    (user_inputs,) = load_user_inputs(ModelSettings(path=path, **options), [model])
    planner = RunPlanner(model, user_inputs, 0, path)
    run = planner.create_run(next(planner.iter_alternatives([]))[0], 0, {}, path.parent)
    return {name: tensor.read() for name, tensor in run.feeds.items()}


def test_weights_are_read_as_onnx_reads_them(tmp_path):
    weights = {
        "w": make_normal(30, 30),
        "half": make_normal(99).astype(np.float16),
        "none": make_normal(0, 2),
    }
    weights |= {"packed": (np.arange(101) % 7).astype(INT4), "scalar": np.array(True)}
    model = parse_model(PRODUCT, 21, **weights)
    model.graph.initializer.append(helper.make_tensor("listed", TensorProto.FLOAT, [100], make_normal(100)))
    onnx.save(model, tmp_path / "model.onnx")
    arrays = [x.read() for x in load_model(tmp_path / "model.onnx", tmp_path).weights.values()]
    for actual, expected in zip(arrays, [*weights.values(), make_normal(100)], strict=True):
        assert (actual.dtype, actual.shape, actual.tolist()) == (
            expected.dtype,
            expected.shape,
            expected.tolist(),
        )


def test_a_file_truncated_anywhere_is_refused(tmp_path):
    model = parse_model(PRODUCT, w=make_normal(3, 3))
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in range(len(data)):
        (tmp_path / "cut.onnx").write_bytes(data[:length])
        with pytest.raises(UserError, match=r"truncated|empty" if length != 2 else "not an ONNX model"):
            load_model(tmp_path / "cut.onnx", tmp_path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"<!doctype html><html>Not found</html>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (
            parse_model("g (float x) => (float y) { y = Add (x, lost) }").SerializeToString(),
            "nothing produces.*'lost'",
        ),
        (parse_model("g (float x) => (float y) { y = Add (x, y) }").SerializeToString(), "depends on itself"),
        (
            parse_model(
                'g (float x) => (float y) { y = local.F (x) } <domain: "local"> F (a) => (b) { b = local.F (a) }'
            ).SerializeToString(),
            "nested more than",
        ),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, contents, message):
    (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(UserError, match=message):
        conformance.check_model(tmp_path / "model.onnx", out=tmp_path / "out")


def save_external(directory, location="model.data", offset=0):
    model, weight = parse_model(PRODUCT), make_normal(30, 30)
    directory.mkdir(exist_ok=True)
    with (directory / "model.data").open("wb") as file:
        file.seek(offset)
        file.write(weight.tobytes())
    tensor = model.graph.initializer.add(
        name="w", data_type=1, dims=[30, 30], data_location=TensorProto.EXTERNAL
    )
    for key, value in {"location": location, "offset": offset, "length": weight.nbytes}.items():
        tensor.external_data.add(key=key, value=str(value))
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    return directory / "model.onnx"


@pytest.mark.parametrize("target", ["wgsl", "ort-webgpu", "backend:onnx_wgsl.backend"])
def test_external_data_past_2_gb_in_a_download_cache(tmp_path, target):
    save_external(tmp_path / "blobs", "weights", offset=2**32)
    (tmp_path / "snapshot").mkdir()
    for name, blob in {"m.onnx": "model.onnx", "weights": "model.data"}.items():
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    report = conformance.check_model(
        tmp_path / "snapshot" / "m.onnx", target=target, out=tmp_path / "out", jobs=1
    )
    assert report.counts == {"pass": 1}
    assert report.model.outputs[0].close


@pytest.mark.parametrize("location", ["../other/model.data", "{parent}/other/model.data", "link"])
def test_external_data_stays_inside_the_directory(tmp_path, location):
    save_external(tmp_path / "other")
    path = save_external(tmp_path / "model", location.format(parent=tmp_path))
    path.with_name("link").symlink_to(tmp_path / "other" / "model.data")
    with pytest.raises(UserError, match="outside the model's directory"):
        load_model(path, tmp_path)


def test_missing_and_short_external_data_are_named(tmp_path):
    with pytest.raises(UserError, match="cannot read its external data 'gone'"):
        load_model(save_external(tmp_path, "gone"), tmp_path)
    path = save_external(tmp_path)
    path.with_suffix(".data").write_bytes(bytes(100))
    with pytest.raises(UserError, match=r"model\.data is truncated"):
        load_model(path, tmp_path)


def test_a_decoder_gets_tokens_a_mask_and_an_empty_past(tmp_path):
    inputs = make_first_inputs(save_model(tmp_path, DECODER, table=make_normal(5, 3)))
    assert inputs["input_ids"].shape == (1, 8)
    assert set(inputs["input_ids"].flat) <= {1, 2, 3, 4}
    assert inputs["attention_mask"].tolist() == [[1] * 8]
    assert inputs["position_ids"].tolist() == [list(range(8))]
    assert (inputs["past_key"].shape, inputs["past_key"].dtype) == ((1, 2, 0, 4), np.float16)
    assert not inputs["use_cache_branch"]


def test_given_inputs_and_dims_set_the_sizes_of_the_rest(tmp_path):
    np.savez(tmp_path / "given.npz", input_ids=np.int32([[1, 2], [3, 4]]))
    path = save_model(tmp_path, DECODER, table=make_normal(5, 3))
    inputs = make_first_inputs(path, inputs=tmp_path / "given.npz", dims={"past_sequence_length": 3})
    assert inputs["input_ids"].dtype == np.int64
    assert inputs["attention_mask"].shape == (2, 5)
    assert inputs["position_ids"].tolist() == [[3, 4], [3, 4]]
    assert inputs["use_cache_branch"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inputs": {"input_id": [[1]]}}, "did you mean 'input_ids'"),
        ({"inputs": {"input_ids": [[1.5]]}}, "must be int64"),
        ({"inputs": {"input_ids": [1]}}, r"has the shape \[1\]"),
        ({"dims": {"batch": 2}}, "did you mean 'batch_size'"),
        ({"dims": {"batch_size": 10**9}}, "past the limit"),
    ],
)
def test_bad_inputs_are_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        make_first_inputs(save_model(tmp_path, DECODER, table=make_normal(5, 3)), **settings)


def test_inputs_must_be_an_npz_file_of_plain_arrays(tmp_path):
    path = save_model(tmp_path, PRODUCT, w=make_normal(30, 30))
    np.save(tmp_path / "one.npy", make_normal(1, 30))
    np.savez(tmp_path / "pickled.npz", x=np.array([{}]))
    for name in ("one.npy", "pickled.npz"):
        with pytest.raises(UserError, match=r"not an \.npz file of plain arrays"):
            make_first_inputs(path, inputs=tmp_path / name)


def test_the_input_that_the_cpu_rejects_is_named(tmp_path):
    text = "g (float[n] x, float[2] other) => (float[3] y, float[2] z) { y = Add (x, w)  z = Neg (other) }"
    with pytest.raises(UserError, match=r"at Add 'y' .*; supply 'x' \(float32\[8\]\) with --inputs"):
        conformance.check_model(save_model(tmp_path, text, w=make_normal(3)), out=tmp_path / "out", jobs=1)
