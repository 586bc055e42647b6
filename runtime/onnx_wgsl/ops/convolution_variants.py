"""The convolutions that ONNX Runtime's optimizer emits: with a fused activation, or channels-last."""

from collections.abc import Callable, Sequence
from typing import Any

from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.ops.convolution import Conv, ConvTranspose
from onnx_wgsl.registry import MICROSOFT, NHWC, find_implementation, operator
from onnx_wgsl.tensor import Tensor

# The attributes that `activation_params` supplies, by activation.
_ACTIVATIONS = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}


def _add_activation(convolve: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(
        x: Tensor,
        w: Tensor,
        bias: Tensor | None = None,
        skip: Tensor | None = None,
        *,
        activation: str = "",
        activation_params: Sequence[float] = (),
        **attributes: Any,
    ) -> Tensor:
        y = convolve(x.widen(), w, bias, **attributes)
        if skip is not None:
            y += skip.expand(y.shape)
        return (_apply_activation(y, activation, activation_params) if activation else y).cast(x.dtype)

    return run


def _apply_activation(y: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    implementation = find_implementation("", name, 14)
    if name not in _ACTIVATIONS or implementation is None:
        raise Unsupported(f"activation {name!r} is not implemented")
    if len(parameters) < len(_ACTIVATIONS[name]):
        raise InvalidInput(f"{name} needs {len(_ACTIVATIONS[name])} activation_params")
    result: Tensor = implementation.function(y, **dict(zip(_ACTIVATIONS[name], parameters)))
    return result


def _use_channels_last(convolve: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, w: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
        return convolve(x.move_axis(-1, 1), w, bias, **attributes).move_axis(1, -1)

    return run


operator("FusedConv", domain=MICROSOFT)(_add_activation(Conv))
operator("Conv", domain=NHWC)(_use_channels_last(_add_activation(Conv)))
operator("ConvTranspose", domain=NHWC)(_use_channels_last(_add_activation(ConvTranspose)))
