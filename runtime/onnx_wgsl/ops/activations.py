"""Activations with attributes, biases or gates."""

from onnx_wgsl.dtypes import FLOAT32
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.registry import MICROSOFT, operator
from onnx_wgsl.tensor import Tensor, apply


@operator()
def PRelu(x: Tensor, slope: Tensor) -> Tensor:
    return apply("prelu", x, slope.expand(x.shape))


@operator()
def LeakyRelu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return PRelu(x, Tensor.from_host(alpha, FLOAT32))


@operator()
def ThresholdedRelu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return apply("thresholded_relu", x, alpha=alpha)


@operator()
def Selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return apply("selu", x, alpha=alpha, beta=gamma)


@operator()
def Elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return Selu(x, alpha=alpha, gamma=1.0)


@operator()
def Celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return apply("celu", x, alpha=alpha)


@operator()
def HardSigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return apply("hard_sigmoid", x, alpha=alpha, beta=beta)


@operator()
def HardSwish(x: Tensor) -> Tensor:
    return apply("hard_swish", x)


@operator()
def Shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return apply("shrink", x, alpha=lambd, beta=bias)


@operator()
def Swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return apply("swish", x, alpha=alpha)


@operator(domain=MICROSOFT)
def QuickGelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return Swish(x, alpha=alpha)


@operator()
@operator(domain=MICROSOFT)
def Gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise InvalidInput(f"approximate is {approximate!r}, not 'none' or 'tanh'")
    return apply("tanh_gelu" if approximate == "tanh" else "gelu", x)


def _add_bias(x: Tensor, bias: Tensor) -> Tensor:
    if bias.shape != x.shape[-1:]:
        raise InvalidInput(f"a bias of shape {list(bias.shape)} does not fit the input's {list(x.shape)}")
    return x.widen() + bias


def _apply_gate(gate: Tensor, value: Tensor) -> Tensor:
    if gate.shape != value.shape:
        raise InvalidInput(f"shapes {list(gate.shape)} and {list(value.shape)} differ")
    return value * gate


@operator(domain=MICROSOFT)
def FastGelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    """As in onnxruntime-web, a bias whose length is not the last dimension repeats along the flattened input."""
    if bias is not None and bias.shape != x.shape[-1:] and bias.size:
        repeated = bias.reshape(-1).expand((-(-x.size // bias.size), bias.size)).reshape(-1)
        return apply("tanh_gelu", x.widen() + repeated[: x.size].reshape(*x.shape), dtype=x.dtype)
    return apply("tanh_gelu", x if bias is None else _add_bias(x, bias), dtype=x.dtype)


@operator(domain=MICROSOFT)
def BiasGelu(x: Tensor, bias: Tensor) -> Tensor:
    return apply("gelu", _add_bias(x, bias), dtype=x.dtype)


@operator(domain=MICROSOFT)
def BiasAdd(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return skip + _add_bias(x, bias)


@operator(domain=MICROSOFT)
def BiasSplitGelu(x: Tensor, bias: Tensor) -> Tensor:
    has_bias, read_half = _add_bias(x, bias), x.shape[-1] // 2
    return _apply_gate(Gelu(has_bias[..., read_half:]), has_bias[..., :read_half]).cast(x.dtype)


@operator()
def GeGLU(a: Tensor, b: Tensor, *, approximate: str = "none") -> Tensor:
    return _apply_gate(Gelu(a.widen(), approximate=approximate), b)


@operator()
def SwiGLU(a: Tensor, b: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _apply_gate(Swish(a.widen(), alpha=alpha), b)
