"""Exports a case in the directory layout of ONNX's node tests."""

from dataclasses import replace

from onnx import helper, numpy_helper

from conformance.core.case import Case


def make_onnx_files(case: Case) -> dict[str, bytes]:
    """Needs every expected output: ONNX's checker requires a type and rank for each input and output."""
    is_fully_declared = not isinstance(case.declared, str) and all(
        case.declared.get(name) is not None for name in case.feeds
    )
    declared = case.declared if is_fully_declared or case.declared == "static" else "rankOnly"
    model = replace(case, declared=declared).to_model()
    for output in model.graph.output:
        tensor = case.expected[output.name]
        dimensions = tensor.shape if declared == "static" else [None] * tensor.ndim
        output.type.CopyFrom(
            helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), dimensions)
        )
    files = {"model.onnx": model.SerializeToString()}
    for role, tensors in (
        ("input", case.feeds),
        ("output", {name: case.expected[name] for name in case.outputs}),
    ):
        for index, (name, tensor) in enumerate(tensors.items()):
            files[f"test_data_set_0/{role}_{index}.pb"] = numpy_helper.from_array(
                tensor, name
            ).SerializeToString()
    return files
