"""An ONNX executor that computes in WGSL, within what a browser's WebGPU offers."""

from onnx_wgsl.device import Device
from onnx_wgsl.errors import InvalidInput, NoAdapter, ShaderError, Unsupported
from onnx_wgsl.session import Session
from onnx_wgsl.tensor import DeviceArray

__all__ = ["Device", "DeviceArray", "InvalidInput", "NoAdapter", "Session", "ShaderError", "Unsupported"]
