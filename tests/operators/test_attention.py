import numpy as np
import pytest

from conformance.core.case import Case
from conformance.operators import interpreter
from onnx_wgsl import backend
from onnx_wgsl.errors import InvalidInput

LOWEST = np.finfo("float32").min


def make_zeros(*shape):
    return np.zeros(shape, "float32")


def run_on_executor(case):
    return backend.prepare(case.to_model()).run(list(case.feeds.values()))


def run_definition(case):
    return [x.value for x in interpreter.evaluate_case(case)]


@pytest.mark.parametrize("run", [run_on_executor, run_definition])
@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ([0, 0], 3),
        ([0, -np.inf], 2),
        ([-np.inf, -np.inf], 0),
        ([LOWEST, LOWEST], 3),
        ([LOWEST, 0], 4),
        ([0], 2),
    ],
)
def test_only_minus_infinity_or_a_short_mask_excludes_a_key(run, mask, expected):
    value = np.array([2, 4], "float32").reshape(1, 1, 2, 1)
    inputs = [make_zeros(1, 1, 1, 1), make_zeros(1, 1, 2, 1), value, np.array([mask], "float32")]
    assert run(Case.single("Attention", inputs, {}, opset=24))[0].item() == pytest.approx(expected)


@pytest.mark.parametrize("run", [run_on_executor, run_definition])
def test_linear_attention_over_more_steps_than_one_dispatch_may_loop(run):
    tokens, size = 150, 200
    wide = np.ones((1, tokens, size), "float32")
    attributes = {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear", "scale": 1.0}
    case = Case.single("LinearAttention", [wide, wide, wide[..., :1]], attributes, opset=27, outputs=2)
    assert run(case)[0].ravel().tolist() == [size * count for count in range(1, tokens + 1)]


def make_decoder_step(last):
    lengths = [np.array([last], "int32"), np.array([4], "int32")]
    inputs = [*[make_zeros(1, 1, 8)] * 3, *[make_zeros(1, 1, 2, 8)] * 2, *lengths]
    heads = {"num_heads": 1, "kv_num_heads": 1}
    return Case.single("GroupQueryAttention", inputs, heads, opset=1, domain="com.microsoft", outputs=3)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (make_decoder_step(-1), "seqlens_k must hold"),
        (make_decoder_step(3), "3 past tokens"),
        (Case.single("Attention", [make_zeros(1, 2, 4)] * 3, {}, opset=23), "columns of Q"),
        (
            Case.single("Attention", [make_zeros(1, 3, 1, 1), *[make_zeros(1, 2, 1, 1)] * 2], {}, opset=23),
            "cannot share",
        ),
        (
            Case.single(
                "RotaryEmbedding", [make_zeros(1, 1, 1, 4), *[make_zeros(1, 1, 1)] * 2], {}, opset=23
            ),
            "cannot turn",
        ),
    ],
)
def test_invalid_input_is_rejected(case, message):
    with pytest.raises(InvalidInput, match=message):
        run_on_executor(case)
