"""A real model, healthy and with a planted fault."""

import pytest
from huggingface_hub import hf_hub_download
from small_models import list_divergences

import conformance
from benchmarks.model_faults import FAULTS, check_with_fault


@pytest.mark.parametrize(("file", "target"), [("model_quantized", "wgsl"), ("model", "ort-webgpu")])
def test_a_healthy_model_passes(tmp_path, file, target):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")
    report = conformance.check_model(path, target=target, out=tmp_path)
    assert conformance.exit_code(report) == 0
    assert report.counts["pass"] > 300
    assert not report.model.unjudged


def test_only_the_nodes_of_a_broken_kernel_are_reported(tmp_path):
    (finding,) = list_divergences(check_with_fault(FAULTS["softmax"], tmp_path))
    assert finding.model_nodes == [f"/encoder/layer.{i}/attention/self/Softmax" for i in range(6)]
    assert (tmp_path / "report" / finding.reproducer).stat().st_size < 2000
    assert not finding.real_data
