"""The `wgsl` target's module. Only workers import the executor, which takes 0.3 s."""

from conformance.core.errors import UserError
from conformance.targets.protocol import Target, TargetSpec


def open_target(spec: TargetSpec) -> Target:
    import onnx_wgsl
    from conformance.targets.wgsl_target import WgslTarget

    if spec.options or "@" in spec.name:
        raise UserError("the wgsl target takes no version and no --option")
    try:
        return WgslTarget(onnx_wgsl.Device(adapter=spec.adapter, shaders=spec.shaders, poison=True))
    except (onnx_wgsl.NoAdapter, onnx_wgsl.ShaderError, OSError) as error:
        raise UserError(str(error)) from None
