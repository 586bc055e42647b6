"""Plants faults in copies of the bundled shaders, for `--shaders`."""

from onnx_wgsl.linker import shader_paths

CONCAT_STOPS_AT_EMPTY = (
    "concat",
    "column >= p.ends[slot]",
    "column >= p.ends[slot] && p.ends[slot] != start",
)
SCATTER_CLAMPS_WRONG_AXIS = (
    "scatter_nd",
    "0, p.dimensions[axis].x - 1)",
    "0, p.dimensions[p.tuple_length - 1u - axis].x - 1)",
)
ADD_WRONG_STRIDE = ("map", "T_FUNCTION(a[address.x], b[address.y])", "T_FUNCTION(a[address.x], b[address.x])")


def plant(directory, *faults):
    directory.mkdir(exist_ok=True)
    for shader, right, wrong in faults:
        path = directory / f"{shader}.wgsl"
        source = (path if path.exists() else shader_paths()[shader]).read_text()
        assert right in source, f"{shader}.wgsl no longer has {right!r}"
        path.write_text(source.replace(right, wrong))
    return directory
