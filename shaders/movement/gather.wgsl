// Reads each element from the address that an index tuple selects. Implements Gather, GatherElements and GatherND.

struct Params {
    threads: u32,
    index_words: i32,
    tuple_length: i32,
    axes: array<vec4<i32>, 8>,  // per component: the dimension and stride of its axis, and its offset in the tuple
    walks: array<Walk, 1>,  // x: the data at index 0; y: the tuple
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<T>;
@group(0) @binding(2) var<storage, read> data: array<T>;
@group(0) @binding(3) var<storage, read> indices: array<i32>;  // of an int64, only the low word is read

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let address = locate(0u, i);
    var source = address.x;
    for (var component = 0; component < p.tuple_length; component++) {
        let axis = p.axes[component];
        source += normalize_index(indices[(address.y + axis.z) * p.index_words], axis.x) * axis.y;
    }
    result[i] = data[source];
}
