// Converts each index of ScatterElements to the flat index of its destination, for scatter.wgsl.

struct Params {
    threads: u32,
    index_words: i32,
    dimension: i32,
    stride: i32,
    walks: array<Walk, 1>,  // x: the result at index 0; y: the index
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> destinations: array<i32>;
@group(0) @binding(2) var<storage, read> indices: array<i32>;  // of an int64, only the low word is read

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let address = locate(0u, i);
    destinations[i] = address.x + normalize_index(indices[address.y * p.index_words], p.dimension) * p.stride;
}
