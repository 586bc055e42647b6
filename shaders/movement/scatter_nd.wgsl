// Converts each index tuple of ScatterND to the index of its destination slice, for scatter.wgsl.

struct Params {
    threads: u32,  // one for each tuple
    index_words: u32,
    tuple_length: u32,
    dimensions: array<vec4<i32>, 8>,  // in x, the dimensions of the data
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> destinations: array<i32>;
@group(0) @binding(2) var<storage, read> indices: array<i32>;  // of an int64, only the low word is read

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    var slice = 0;
    for (var axis = 0u; axis < p.tuple_length; axis++) {
        let dimension = p.dimensions[axis].x;
        let index = indices[(i * p.tuple_length + axis) * p.index_words];
        let wrapped = select(index, index + dimension, index < 0);
        let clamped = clamp(wrapped, 0, p.dimensions[axis].x - 1);
        slice = slice * dimension + clamped;
    }
    destinations[i] = slice;
}
