// Copies one strided view to another. This materializes the views of Transpose, Slice, Expand and similar operators.

struct Params {
    threads: u32,
    walks: array<Walk, 1>,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> destination: array<T>;
@group(0) @binding(2) var<storage, read> source: array<T>;

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let address = locate(0u, i);
    destination[address.y] = source[address.x];
}
