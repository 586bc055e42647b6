"""Recurrent layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conformance.core.dtypes import FLOAT32, INT8, INT32, UINT8, Array
from conformance.operators.recurrent_cells import (
    ACTIVATIONS,
    IS_REVERSED,
    Layer,
    multiply_state,
    project_inputs,
    split_last_axis,
)
from conformance.operators.registry import MICROSOFT, NodeInvocation, operator
from conformance.rounding import Approx
from conformance.rounding.dynamic_quantization import PAIR_COUNT, quantize_dynamically, requantize_state
from conformance.sampling.draw import Call, Draw, Scale
from conformance.sampling.values import Range, ValueRanges, make_bounded_ranges

_INPUT_RANGES = ValueRanges(
    (Range("uniform", -1, 1, 4), Range("normal", -4, 4, 4), Range("uniform", -120, 120)), ()
)
_MAX_STEP_COUNTS = {Scale.SMALL: 5, Scale.TILED: 12, Scale.LARGE: 70, Scale.HUGE: 400}
_BOUNDED_ACTIVATIONS = ("Tanh", "Sigmoid", "ScaledTanh", "HardSigmoid", "Softsign")


def _draw_activations(draw: Draw, count: int, steps: int) -> dict[str, Any]:
    """Long sequences get bounded activations, which cannot overflow. Disputed defaults are never omitted."""
    candidates = list(ACTIVATIONS)[
        : None if draw.boolean(0.65, label="has_optional_activations") else 3
    ]  # ONNX requires only the first three
    names = [
        draw.choice(
            *(name for name in candidates if steps <= 4 or name in _BOUNDED_ACTIVATIONS), label="activations"
        )
        for _ in range(count)
    ]
    parameter_counts = [len(ACTIVATIONS[name].defaults) for name in names]
    if not {"Affine", "ScaledTanh", "ThresholdedRelu"}.intersection(names) and not draw.boolean(
        0.7, label="has_activation_parameters"
    ):
        return {"activations": names}
    return {
        "activations": names,
        "activation_alpha": [
            draw.choice(0.5, 0.3, 1.25, label="activation_alpha")
            for parameter_count in parameter_counts
            if parameter_count >= 1
        ]
        or None,
        "activation_beta": [
            draw.choice(0.25, 0.7, -0.4, label="activation_beta")
            for parameter_count in parameter_counts
            if parameter_count == 2
        ]
        or None,
    }


def _draw_layer(draw: Draw, gates: int, functions: int, states: int = 1) -> Call:
    direction = draw.choice(
        None, "reverse", "bidirectional", "forward", weights=(3, 2, 4, 1), label="direction"
    )
    directions = len(IS_REVERSED[direction or "forward"])
    batch = draw.dimension(empty=False, max_size=5, label="batch_size")
    steps, hidden, inputs = draw.dimensions(3, empty=False, label="sizes")
    hidden, inputs = min(hidden, 520 if draw.scale == Scale.HUGE else 260), min(inputs, 2100)
    steps = min(steps, _MAX_STEP_COUNTS[draw.scale], 2 + 100 * _MAX_STEP_COUNTS[draw.scale] // (hidden * 4))
    if draw.scale > Scale.SMALL and draw.boolean(
        0.08, label="has_large_batch"
    ):  # a large batch, since a kernel may use one workgroup per sequence
        batch, steps, hidden, inputs = (
            draw.integer(65, 1500, label="large_batch_size"),
            min(steps, 2),
            min(hidden, 3),
            min(inputs, 3),
        )
    layout = draw.choice(None, 1, 0, weights=(7, 2, 1), label="layout") if draw.opset >= 14 else None

    def draw_weights(*shape: int, terms: int = 1) -> Array:
        """The bound keeps the gates from saturating and the recurrence from becoming chaotic."""
        bound = 1.5 / 2 ** (terms.bit_length() // 2)
        return draw.tensor((directions, *shape), values=make_bounded_ranges(-bound, bound), label="weights")

    def draw_state() -> Array | None:
        shape = (batch, directions, hidden) if layout else (directions, batch, hidden)
        return (
            draw.tensor(shape, values=make_bounded_ranges(-1, 1), label="initial_state")
            if draw.boolean(label="has_initial_state")
            else None
        )

    tensors = [
        draw.tensor(
            (batch, steps, inputs) if layout else (steps, batch, inputs), values=_INPUT_RANGES, label="X"
        ),
        draw_weights(gates * hidden, inputs, terms=inputs),
        draw_weights(gates * hidden, hidden, terms=hidden),
        draw_weights(2 * gates * hidden) if draw.boolean(0.65, label="has_B") else None,
        np.resize(
            np.array(
                draw.integers(min(batch, 5), int(not draw.allow_empty), steps, label="sequence_lens"), INT32
            ),
            batch,
        )
        if draw.boolean(0.35, label="has_sequence_lens")
        else None,
        *(draw_state() for _ in range(states)),
        draw_weights(3 * hidden) if states == 2 and draw.boolean(0.35, label="has_P") else None,
    ]
    attributes = {
        "hidden_size": hidden,
        "direction": direction,
        "layout": layout,
        "clip": draw.optional(draw.choice(0.8, 1.5, label="clip"), 0.2, label="has_clip"),
        **(
            _draw_activations(draw, functions * directions, steps)
            if draw.boolean(0.4, label="has_activations")
            else {}
        ),
    }
    outputs = [not draw.boolean(0.2, label="omits_output") for _ in range(1 + states)]
    return Call(tensors, attributes, outputs if any(outputs) else 1)


def draw_rnn(draw: Draw) -> Call:
    return _draw_layer(draw, gates=1, functions=1)


def draw_gru(draw: Draw) -> Call:
    call = _draw_layer(draw, gates=3, functions=2)
    return replace(
        call, attributes={**call.attributes, "linear_before_reset": draw.flag(label="linear_before_reset")}
    )


def draw_lstm(draw: Draw) -> Call:
    call = _draw_layer(draw, gates=4, functions=3, states=2)
    return replace(
        call,
        attributes={
            **call.attributes,
            "input_forget": draw.choice(None, 1, 0, weights=(7, 2, 1), label="input_forget"),
        },
    )


def draw_quantized_lstm(draw: Draw) -> Call:
    """The CPU needs equal zero points for all channels, and zero-pads the state only if Y is an output."""
    call = draw_lstm(draw)
    tensors = list(call.inputs)
    dtype, per_channel = draw.choice(UINT8, INT8, label="weight_dtype"), draw.boolean(label="is_per_channel")
    for index, floats in enumerate(call.inputs[1:3], 1):
        assert floats is not None
        directions, channels, terms = floats.shape
        shape = (directions, channels) if per_channel else (directions,)
        step = 2.0 ** -(6 + terms.bit_length() // 2)
        zero = (
            0
            if dtype == INT8 and per_channel
            else draw.integer(-9, 9, label="weight_zero_point") + 128 * (dtype == UINT8)
        )
        tensors[index] = draw.tensor(
            (directions, terms, channels), dtype, make_bounded_ranges(-128, 255), label="quantized_weights"
        )
        tensors += [
            draw.tensor(shape, values=make_bounded_ranges(step / 4, step), label="weight_scale"),
            np.full(shape, zero, dtype),
        ]
    return Call(tensors, call.attributes, call.outputs if tensors[4] is None else 3)


def _find_softplus_fault(invocation: NodeInvocation) -> str | None:
    x = invocation.inputs[0]
    if (
        "Softplus" in invocation.attributes.get("activations", ())
        and x is not None
        and (np.abs(x) > 30).any()
    ):
        return "its Softplus overflows in exp"
    return None


@operator(draw_rnn, cpu_fault=_find_softplus_fault)
def RNN(
    x: Approx,
    w: Approx,
    r: Approx,
    b: Approx | None = None,
    lens: Approx | None = None,
    initial_h: Approx | None = None,
    *,
    activations: Sequence[str] = (),
    **attributes: Any,
) -> list[Approx]:
    layer = Layer(activations, ("Tanh",), **attributes)
    (activate,), r = layer.get_activations(), r.transpose(0, 2, 1)

    def cell(projected: Approx, state: Sequence[Approx], _: Sequence[Array]) -> list[Approx]:
        return [activate(layer.clip_gate(projected + multiply_state(state[0], r)))]

    return layer.run(
        cell, project_inputs(layer.to_time_major(x), w.transpose(0, 2, 1), b), lens, [initial_h], r.shape[1]
    )


@operator(draw_gru, cpu_fault=_find_softplus_fault)
def GRU(
    x: Approx,
    w: Approx,
    r: Approx,
    b: Approx | None = None,
    lens: Approx | None = None,
    initial_h: Approx | None = None,
    *,
    activations: Sequence[str] = (),
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Approx]:
    layer = Layer(activations, ("Sigmoid", "Tanh"), **attributes)
    (gate, activate), hidden = layer.get_activations(), r.shape[2]
    r_z, r_r, r_h = split_last_axis(r.transpose(0, 2, 1), 3)
    reset_bias: Approx | float = 0.0  # the part of the bias that the reset gate multiplies
    if b is not None and linear_before_reset:
        reset_bias = b[:, None, 5 * hidden :]
        b = b.rearrange(lambda bias: np.where(np.arange(6 * hidden) < 5 * hidden, bias, 0))

    def cell(projected: Approx, state: Sequence[Approx], _: Sequence[Array]) -> list[Approx]:
        (h,), (x_z, x_r, x_h) = state, split_last_axis(projected, 3)
        update = gate(layer.clip_gate(x_z + multiply_state(h, r_z)))
        reset = gate(layer.clip_gate(x_r + multiply_state(h, r_r)))
        recurrent_term = (
            reset * (multiply_state(h, r_h) + reset_bias)
            if linear_before_reset
            else multiply_state(reset * h, r_h)
        )
        return [(1 - update) * activate(layer.clip_gate(x_h + recurrent_term)) + update * h]

    return layer.run(
        cell, project_inputs(layer.to_time_major(x), w.transpose(0, 2, 1), b), lens, [initial_h], hidden
    )


def _compute_lstm(
    x: Approx,
    w: Approx,
    r: Approx,
    b: Approx | None = None,
    lens: Approx | None = None,
    initial_h: Approx | None = None,
    initial_c: Approx | None = None,
    p: Approx | None = None,
    *,
    prepare_state: Callable[[Approx, Array], Approx] = lambda h, tolerance: h,
    activations: Sequence[str] = (),
    input_forget: int = 0,
    **attributes: Any,
) -> list[Approx]:
    """`w` and `r` have the gates on the last axis. ONNX does not say whether `clip` applies to the output cell."""
    layer = Layer(activations, ("Sigmoid", "Tanh", "Tanh"), **attributes)
    gate, activate, activate_cell = layer.get_activations()
    peepholes = None if p is None else split_last_axis(p[:, None], 3)

    def cell(projected: Approx, state: Sequence[Approx], tolerances: Sequence[Array]) -> list[Approx]:
        h, c = state
        sums = split_last_axis(projected + multiply_state(prepare_state(h, tolerances[0]), r), 4)

        def compute_gate(index: int, cell_state: Approx) -> Approx:
            return gate(
                layer.clip_gate(sums[index] + peepholes[index] * cell_state if peepholes else sums[index])
            )

        input_gate = compute_gate(0, c)
        c = (1 - input_gate if input_forget else compute_gate(2, c)) * c + input_gate * activate(
            layer.clip_gate(sums[3])
        )
        uncertainty = 0 if layer.clip is None else 2 * np.maximum(np.abs(c.value) - layer.clip, 0)
        return [compute_gate(1, c) * activate_cell(Approx(c.value, c.error + uncertainty, c.dtype)), c]

    return layer.run(
        cell, project_inputs(layer.to_time_major(x), w, b), lens, [initial_h, initial_c], r.shape[1]
    )


@operator(draw_lstm, cpu_fault=_find_softplus_fault)
def LSTM(x: Approx, w: Approx, r: Approx, *others: Approx | None, **attributes: Any) -> list[Approx]:
    return _compute_lstm(x, w.transpose(0, 2, 1), r.transpose(0, 2, 1), *others, **attributes)


@operator(draw_quantized_lstm, domain=MICROSOFT, types=[FLOAT32], cpu_fault=_find_softplus_fault)
def DynamicQuantizeLSTM(x: Approx, w: Approx, r: Approx, *others: Any, **attributes: Any) -> list[Approx]:
    """The input is quantised once, up to the longest sequence, and each direction's state at every step."""
    b, lens, initial_h, initial_c, p, w_scale, w_zero, r_scale, r_zero = others

    def dequantize(weights: Approx, scale: Approx, zero_point: Approx) -> Approx:
        shape = (weights.shape[0], 1, -1)
        return (weights.with_dtype(FLOAT32) - zero_point.with_dtype(FLOAT32).reshape(*shape)) * scale.reshape(
            *shape
        )

    max_length = len(x.value) if lens is None else max(int(lens.value.max()), 1)
    levels, x_scale = quantize_dynamically(x[np.minimum(np.arange(len(x.value)), max_length - 1)], (0, 1, 2))
    inputs = levels * x_scale, dequantize(w, w_scale, w_zero), dequantize(r, r_scale, r_zero)
    prepare_state = partial(requantize_state, random=np.random.default_rng(0))
    return _compute_lstm(
        *inputs,
        b,
        lens,
        initial_h,
        initial_c,
        p,
        prepare_state=prepare_state,
        pair_count=PAIR_COUNT,
        **attributes,
    )
