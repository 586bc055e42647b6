"""Parses the C type names that opening a device needs. cffi takes 15 ms for each parse, however long the text."""

from wgpu.backends.wgpu_native._api import ffi

# As wgpu-py and `commands.py` spell them. A name that is missing here only costs its own parse.
_CALLBACK_NAMES = (
    "void(WGPUDevice const *, WGPUDeviceLostReason, WGPUStringView, void *, void *)",
    "void(WGPUDevice const *, WGPUErrorType, WGPUStringView, void *, void *)",
    "void(WGPURequestDeviceStatus, WGPUDevice, WGPUStringView, void *, void *)",
    "void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)",
)
_OTHER_NAMES = ("WGPUChainedStruct * ", "uint32_t *")


def preload_c_types() -> None:
    """Fills cffi's cache of type names from one function declaration that has a parameter of each type."""
    typedefs = [name for name in ffi.list_types()[0] if name.startswith("WGPU") and "Proc" not in name]
    names = [*_CALLBACK_NAMES, *_OTHER_NAMES, *(f"{name} *" for name in typedefs)]
    # A parameter cannot be an array, so it points to one.
    arrays = {"char []": "char(*)[]", **{f"{name}[]": f"{name}(*)[]" for name in typedefs}}
    parameters = ffi.typeof(f"void(*)({', '.join([*names, *arrays.values()])})").args
    for name, parameter in zip([*names, *arrays], parameters, strict=True):
        ffi._parsed_types[name] = parameter.item if name in arrays else parameter, False
