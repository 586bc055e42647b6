// Arithmetic progressions: Range, and the indices from 0.

struct Params {
    threads: u32,
    narrow: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<T>;
@group(0) @binding(2) var<storage, read> start: array<T>;
@group(0) @binding(3) var<storage, read> delta: array<T>;

@compute @workgroup_size(GROUP_SIZE)
fn indices(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i < p.threads { result[i] = T_from_u32(i); }
}

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    result[i] = T_narrow(T_add(start[0], T_mul(T_from_u32(i), delta[0])), p.narrow);
}
