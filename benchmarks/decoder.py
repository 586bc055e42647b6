"""Builds a Llama-shaped decoder with random 4-bit weights and a KV cache, from the operators that browsers get."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

HEAD_SIZE, BLOCK_SIZE, MAX_POSITIONS = 64, 32, 2048
MICROSOFT = "com.microsoft"


def build_decoder(
    layer_count: int, hidden_size: int, dtype: Any = np.float16, vocabulary_size: int = 32000
) -> onnx.ModelProto:
    """`hidden_size` is a multiple of 256: four query heads share each key-value head."""
    head_count = hidden_size // HEAD_SIZE
    kv_head_count, element_type = head_count // 4, helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    rng = np.random.default_rng(0)
    graph = onnx.GraphProto(name="decoder")

    def add_weight(array: Any) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(array), f"w{len(graph.initializer)}"))
        return graph.initializer[-1].name

    def add_node(op_type: str, inputs: list[str], outputs: list[str] | None = None, **attributes: Any) -> str:
        name = f"{op_type}_{len(graph.node)}"
        graph.node.append(helper.make_node(op_type, inputs, outputs or [name], name, **attributes))
        return graph.node[-1].output[0]

    def add_linear(x: str, k: int, n: int, outputs: list[str] | None = None) -> str:
        codes = rng.integers(0, 256, (n, k // BLOCK_SIZE, BLOCK_SIZE // 2), np.uint8)
        scales = (rng.choice([-1, 1], n * k // BLOCK_SIZE) * 0.2 / k**0.5).astype(dtype)
        inputs = [x, add_weight(codes), add_weight(scales)]
        return add_node("MatMulNBits", inputs, outputs, domain=MICROSOFT, K=k, N=n, block_size=BLOCK_SIZE)

    def add_norm(x: str) -> str:
        scale = add_weight(np.ones(hidden_size, dtype))
        return add_node("SimplifiedLayerNormalization", [x, scale], axis=-1, epsilon=1e-5)

    declare = helper.make_tensor_value_info
    graph.input.append(declare("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"]))
    graph.input.append(declare("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]))
    graph.output.append(declare("logits", element_type, ["batch_size", "sequence_length", vocabulary_size]))
    one = add_weight([1])
    mask_sum = add_node("ReduceSum", ["attention_mask", one], keepdims=0)
    last_positions = add_node("Cast", [add_node("Sub", [mask_sum, one])], to=TensorProto.INT32)
    mask_length = add_node("Gather", [add_node("Shape", ["attention_mask"]), add_weight(1)])
    total_length = add_node("Cast", [mask_length], to=TensorProto.INT32)
    angles = np.outer(np.arange(MAX_POSITIONS), 1e4 ** (-np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
    cos, sin = add_weight(np.cos(angles).astype(dtype)), add_weight(np.sin(angles).astype(dtype))
    embeddings = add_weight(rng.standard_normal((vocabulary_size, hidden_size), np.float32).astype(dtype))
    x = add_node("Gather", [embeddings, "input_ids"])
    for layer in range(layer_count):
        past = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        present = [f"present.{layer}.{part}" for part in ("key", "value")]
        for values, names, length in ((graph.input, past, "past"), (graph.output, present, "total")):
            shape = ["batch_size", kv_head_count, f"{length}_sequence_length", HEAD_SIZE]
            values.extend(declare(name, element_type, shape) for name in names)
        h = add_norm(x)
        qkv = [add_linear(h, hidden_size, n * HEAD_SIZE) for n in (head_count, kv_head_count, kv_head_count)]
        h = add_node(
            "GroupQueryAttention",
            [*qkv, *past, last_positions, total_length, cos, sin],
            [f"attention.{layer}", *present],
            domain=MICROSOFT,
            num_heads=head_count,
            kv_num_heads=kv_head_count,
            do_rotary=1,
        )
        x = add_node("Add", [x, add_linear(h, hidden_size, hidden_size)])
        h = add_norm(x)
        gate, up = (add_linear(h, hidden_size, 4 * hidden_size) for _ in range(2))
        h = add_node("Mul", [add_node("Mul", [gate, add_node("Sigmoid", [gate])]), up])
        x = add_node("Add", [x, add_linear(h, 4 * hidden_size, hidden_size)])
    add_linear(add_norm(x), hidden_size, vocabulary_size, ["logits"])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
