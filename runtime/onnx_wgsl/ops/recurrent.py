"""Recurrent layers: one matrix product for the inputs of all steps, then a kernel that runs many steps per dispatch."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from onnx_wgsl.dtypes import FLOAT32, UINT32
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.kernels.checks import check_lengths, check_shape
from onnx_wgsl.kernels.contraction import matmul
from onnx_wgsl.kernels.reduce import reduce
from onnx_wgsl.launch import MAX_LOOP_ITERATIONS, launch_kernel
from onnx_wgsl.ops.quantization import DequantizeLinear
from onnx_wgsl.registry import MICROSOFT, operator
from onnx_wgsl.tensor import Tensor, apply, read_ints

_THREADS = 256  # as in recurrent.wgsl
_CELL_STATE = 2  # the plane of LSTM's cell state
_BACKWARD = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}

# The case in the shader's `activate`, the default alpha and beta, and how many of those two a node may set.
_ACTIVATIONS = {
    "tanh": (0, 1.0, 1.0, 0),
    "scaledtanh": (0, 1.0, 1.0, 2),
    "sigmoid": (1, 0.0, 0.0, 0),
    "affine": (2, 1.0, 0.0, 2),
    "relu": (4, 0.0, 0.0, 0),
    "leakyrelu": (3, 0.01, 0.0, 1),
    "thresholdedrelu": (4, 1.0, 0.0, 1),
    "hardsigmoid": (5, 0.2, 0.5, 2),
    "elu": (6, 1.0, 0.0, 1),
    "softsign": (7, 0.0, 0.0, 0),
    "softplus": (8, 0.0, 0.0, 0),
}


class RecurrentInput(IntEnum):
    """The operand of the recurrent weights: the hidden state, its product with the reset gate, or its quantization."""

    PLAIN = 0
    RESET = 1
    QUANTIZED = 2


class Cell(NamedTuple):
    name: str
    gates: int
    activations: tuple[str, ...]
    recurrent_input: RecurrentInput = RecurrentInput.PLAIN


_LSTM = Cell("lstm", 4, ("Sigmoid", "Tanh", "Tanh"))


def _encode_activations(
    names: Sequence[str], roles: int, directions: int, alphas: Sequence[float], betas: Sequence[float]
) -> list[Sequence[float]]:
    if len(names) < roles * directions or any(name.lower() not in _ACTIVATIONS for name in names):
        raise InvalidInput(f"activations must name {roles * directions} of {', '.join(_ACTIVATIONS)}")
    rows: list[Sequence[float]] = [()] * 6
    remaining_alphas, remaining_betas = iter(alphas), iter(betas)
    for index, name in enumerate(names[: roles * directions]):
        kind, alpha, beta, settable = _ACTIVATIONS[name.lower()]
        rows[index // roles * 3 + index % roles] = (
            kind,
            next(remaining_alphas, alpha) if settable >= 1 else alpha,
            next(remaining_betas, beta) if settable == 2 else beta,
        )
    return rows


def _get_or_zeros(name: str, x: Tensor | None, *shape: int) -> Tensor:
    x = Tensor.from_host(np.zeros(shape, FLOAT32)) if x is None else x.widen()
    check_shape(name, x, *shape)
    return x


def _run_layer(
    cell: Cell,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float = float(np.finfo(FLOAT32).max),
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    **unknown: Any,
) -> list[Tensor]:
    if unknown:
        raise Unsupported(f"attribute {min(unknown)} is not implemented")
    if direction not in _BACKWARD:
        raise InvalidInput(f"direction is {direction!r}, not one of {', '.join(_BACKWARD)}")
    check_shape("X", x, None, None, None)
    x, directions = x.move_axis(int(bool(layout)), 0), len(_BACKWARD[direction])
    (steps, batch, inputs), hidden = x.shape, check_shape("R", r, directions, None, hidden_size)[2]
    check_shape("R", r, directions, cell.gates * hidden, hidden)
    check_shape("W", w, directions, cell.gates * hidden, inputs)
    lengths = [steps] * batch if lens is None else check_lengths("sequence_lens", lens, batch, steps)

    state = Tensor.empty((4, directions, batch, hidden), FLOAT32)
    planes = state.move_axis(1, 2) if layout else state
    planes[0] = _get_or_zeros("initial_h", initial_h, *planes.shape[1:])
    if cell.name == "lstm":
        planes[_CELL_STATE] = _get_or_zeros("initial_c", initial_c, *planes.shape[1:])
    weights = Tensor.empty((directions, hidden, hidden, 4), FLOAT32)
    weights[..., : cell.gates] = r.widen().reshape(directions, cell.gates, hidden, hidden).permute(0, 3, 2, 1)
    y = Tensor.empty((steps, directions, batch, hidden), x.dtype)
    names = activations or cell.activations * directions
    arguments: dict[str, Any] = {
        "projected": matmul(x.widen().reshape(steps * batch, inputs), w.widen().move_axis(1, 2)),
        "biases": _get_or_zeros("B", b, directions, 2 * cell.gates * hidden),
        "peepholes": _get_or_zeros("P", p, directions, 3 * hidden),
        "lengths": Tensor.from_host(lengths, UINT32),
        "activations": _encode_activations(
            names, len(cell.activations), directions, activation_alpha, activation_beta
        ),
    }
    stride = _count_steps_per_dispatch(cell, batch, hidden)
    for first in range(0, steps if hidden else 0, stride):
        launch_kernel(
            "recurrent",
            {"CELL": cell.name},
            workgroups=directions * batch,
            first_step=first,
            end_step=min(first + stride, steps),
            steps=steps,
            batch=batch,
            hidden=hidden,
            gates=cell.gates,
            backward=_BACKWARD[direction],
            clip=clip,
            input_forget=bool(input_forget),
            recurrent_input=cell.recurrent_input,
            y=y,
            state=state,
            weights=weights,
            **arguments,
        )
    finals = (steps % 2, _CELL_STATE) if cell.name == "lstm" else (steps % 2,)
    return [y.move_axis(2, 0) if layout else y, *(planes[plane].cast(x.dtype) for plane in finals)]


def _count_steps_per_dispatch(cell: Cell, batch: int, hidden: int) -> int:
    if cell.recurrent_input == RecurrentInput.QUANTIZED and batch > 1:
        # The batch shares one quantization scale, and workgroups synchronize only between dispatches.
        return 1
    products = 3 if cell.recurrent_input == RecurrentInput.RESET else 1
    return max(MAX_LOOP_ITERATIONS // ((hidden // _THREADS + 2) * products * (hidden // 4 + 12)), 1)


@operator()
def RNN(*inputs: Any, **attributes: Any) -> list[Tensor]:
    return _run_layer(Cell("rnn", 1, ("Tanh",)), *inputs, **attributes)


@operator()
def GRU(*inputs: Any, linear_before_reset: int = 0, **attributes: Any) -> list[Tensor]:
    recurrent_input = RecurrentInput.PLAIN if linear_before_reset else RecurrentInput.RESET
    return _run_layer(Cell("gru", 3, ("Sigmoid", "Tanh"), recurrent_input), *inputs, **attributes)


@operator()
def LSTM(*inputs: Any, **attributes: Any) -> list[Tensor]:
    return _run_layer(_LSTM, *inputs, **attributes)


def _dequantize_weights(name: str, weights: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Returns [directions, gates * hidden, inputs], the layout of LSTM's weights."""
    directions, terms, channels = check_shape(name, weights, None, None, None)
    scale, zero = (
        x.reshape(directions, 1, -1).expand((directions, 1, channels)) for x in (scale, zero_point)
    )
    return DequantizeLinear(weights, scale, zero, axis=1, block_size=terms).move_axis(1, 2)


@operator(domain=MICROSOFT)
def DynamicQuantizeLSTM(x: Tensor, w: Tensor, r: Tensor, *others: Any, **attributes: Any) -> list[Tensor]:
    b, lens, initial_h, initial_c, p, w_scale, w_zero, r_scale, r_zero = others
    used = x if lens is None else x[: max([1, *read_ints(lens)])]
    x = apply("fake_quantize", x, reduce("min", used, range(x.ndim)), reduce("max", used, range(x.ndim)))
    w, r = _dequantize_weights("W", w, w_scale, w_zero), _dequantize_weights("R", r, r_scale, r_zero)
    cell = _LSTM._replace(recurrent_input=RecurrentInput.QUANTIZED)
    return _run_layer(cell, x, w, r, b, lens, initial_h, initial_c, p, **attributes)
