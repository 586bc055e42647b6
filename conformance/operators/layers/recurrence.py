"""Recurrent layers, audio front ends and decoding loops."""

from dataclasses import replace

import numpy as np

from conformance.core.dtypes import BOOL, FLOAT32, INT8, INT64
from conformance.operators.registry import layer
from conformance.sampling.bodies import Body
from conformance.sampling.draw import Scale, as_int64
from conformance.sampling.layers import HUGE_ELEMENT_COUNT, NORMAL_RANGES, LayerBuilder
from conformance.sampling.values import make_bounded_ranges

_GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4, "DynamicQuantizeLSTM": 4}
_FRAME_LENGTHS = (20, 64, 256, 400, 512, 1024)


@layer("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM", huge="direct")
def build_recurrent_layer(graph: LayerBuilder) -> None:
    """As PyTorch exports it: with biases, an initial state and every output."""
    draw, gate_count = graph.draw, _GATE_COUNTS[graph.op]
    if draw.scale == Scale.HUGE:  # a wide input, since the reference's cost grows with the state
        length, batch, input_size, hidden, directions = 1, HUGE_ELEMENT_COUNT // 4096, 4096, 1, 1
    else:
        batch, directions = graph.draw_batch_size(), draw.choice(1, 2, label="direction_count")
        hidden = graph.draw_channels((graph.budget / 4) ** 0.5, label="hidden_size")
        input_size = graph.draw_channels(graph.budget / 4 / hidden, label="input_size")
        length = graph.draw_length((graph.budget / 80 / batch) ** 0.5 + 1)
    x, rows = graph.draw_input([length, batch, input_size], NORMAL_RANGES), gate_count * hidden
    weights, quantization = [], []
    for name, size in (("W", input_size), ("R", hidden)):
        if graph.domain:
            weights.append(graph.draw_weight([directions, size, rows], size, INT8, label=name))
            quantization += [np.full(directions, size**-0.5 / 128, FLOAT32), np.zeros(directions, INT8)]
        else:
            weights.append(graph.draw_weight([directions, rows, size], size, label=name))
    bias = graph.draw_weight([directions, 2 * rows], label="B")
    states = [
        graph.draw_input([directions, batch, hidden], make_bounded_ranges(-1, 1), label="initial_state")
        for _ in range(2 if gate_count == 4 else 1)
    ]
    graph.add_operator(
        *(x, *weights, bias, None, *states, None, *quantization),
        outputs=1 + len(states),
        hidden_size=hidden,
        direction="bidirectional" if directions == 2 else None,
        linear_before_reset=1 if graph.op == "GRU" else None,
    )


def _draw_frame_length(graph: LayerBuilder) -> int:
    if graph.draw.scale == Scale.HUGE:
        return 4
    return graph.draw_size(_FRAME_LENGTHS, graph.budget / 4, label="frame_length")


@layer("STFT")
def build_spectrogram(graph: LayerBuilder) -> None:
    batch, length = graph.draw_batch_size(), _draw_frame_length(graph)
    step = length // 4
    frame_count = graph.draw_length(graph.budget / batch / length, label="frame_count")
    signal = graph.draw_input([batch, length + (frame_count - 1) * step, 1], make_bounded_ranges(-1, 1))
    window = (np.sin(np.pi * np.arange(length) / length) ** 2 + 0.01).astype(graph.draw.dtype)
    graph.add_operator(signal, as_int64(step), window, as_int64(length), onesided=1)


@layer("DFT")
def build_frame_transform(graph: LayerBuilder) -> None:
    batch, length = graph.draw_batch_size(), _draw_frame_length(graph)
    inverse = graph.draw.integer(0, 1, label="inverse")
    frames = graph.draw_input([batch, graph.draw_length(graph.budget / batch / length), length, 1 + inverse])
    graph.add_operator(frames, axis=2, inverse=inverse, onesided=1 - inverse)


@layer("HannWindow", "HammingWindow", "BlackmanWindow", dtypes=[FLOAT32], huge="direct")
def build_window(graph: LayerBuilder) -> None:
    size = HUGE_ELEMENT_COUNT if graph.draw.scale == Scale.HUGE else _draw_frame_length(graph)
    graph.add_operator(graph.add_input(as_int64(size)))


@layer("MelWeightMatrix", dtypes=[FLOAT32], huge="direct")
def build_mel_filters(graph: LayerBuilder) -> None:
    bands, length, rate = graph.draw.choice(
        (40, 256, 8000), (80, 400, 16_000), (80, 1024, 22_050), label="form"
    )
    length = 2 * HUGE_ELEMENT_COUNT // bands if graph.draw.scale == Scale.HUGE else length
    edges = (np.array(hertz, FLOAT32) for hertz in (0, 0.48 * rate))
    graph.add_operator(graph.add_input(as_int64(bands)), as_int64(length), as_int64(rate), *edges)


@layer("If")
def build_merged_decoder(graph: LayerBuilder) -> None:
    """Branches that differ in whether they read the cache."""
    shape, captures = graph.draw_token_shape(), graph.inputs
    branches = {}
    for name, op in (("then", "Add"), ("else", "Mul")):
        body = Body(graph.draw, name, captures)
        x = body.capture(graph.draw.tensor(shape, values=NORMAL_RANGES, label="input"))
        x = replace(x, shape=[None] * 3)
        branches[f"{name}_branch"] = body.make_graph([body.add_node(op, [x, x], x)])
    condition = np.array([graph.draw.boolean(label="use_cache_branch")])
    add_condition = graph.add_constant if graph.draw.scale == Scale.HUGE else graph.add_input
    graph.add_operator(add_condition(condition), **branches)


@layer("Loop", "Scan")
def build_recurrence(graph: LayerBuilder) -> None:
    """A hidden state that is updated at every step."""
    batch, length, hidden = graph.draw_token_shape()
    body, step_count = (
        Body(graph.draw, "body", graph.inputs),
        min(length, 2 if graph.draw.scale == Scale.HUGE else 8),
    )
    state = graph.draw_input([batch, hidden])
    if graph.op == "Scan":
        x, item = (body.add_input(graph.draw.dtype, [None, hidden]) for _ in range(2))
        updated = body.add_node("Tanh", [body.add_node("Add", [x, item], x)], x)
        items = graph.draw_input([batch, step_count, hidden], label="items")
        graph.add_operator(
            state, items, body=body.make_graph([updated]), num_scan_inputs=1, scan_input_axes=[1]
        )
    else:
        _, condition, x = (
            body.add_input(INT64, []),
            body.add_input(BOOL, []),
            body.add_input(graph.draw.dtype, [None, hidden]),
        )
        outputs = [body.add_node("Identity", [condition], condition), body.add_node("Tanh", [x], x)]
        graph.add_operator(as_int64(step_count), np.array(True), state, body=body.make_graph(outputs))
