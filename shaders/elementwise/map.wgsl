// Applies a library function to each element of up to three broadcast operands.

struct Params {
    threads: u32,
    narrow: u32,
    // The operator's float attributes, for the functions that have any.
    alpha: f32,
    beta: f32,
    walks: array<Walk, 1>,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<R>;
@group(0) @binding(2) var<storage, read> a: array<T>;
@group(0) @binding(3) var<storage, read> b: array<U>;
@group(0) @binding(4) var<storage, read> c: array<V>;

@compute @workgroup_size(GROUP_SIZE)
fn unary(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let address = locate(0u, i);
    result[i] = R_narrow(R(T_FUNCTION(a[address.x])), p.narrow);
}

@compute @workgroup_size(GROUP_SIZE)
fn binary(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let address = locate(0u, i);
    result[i] = R_narrow(R(T_FUNCTION(a[address.x], b[address.y])), p.narrow);
}

@compute @workgroup_size(GROUP_SIZE)
fn ternary(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let address = locate(0u, i);
    result[i] = R_narrow(R(T_FUNCTION(a[address.x], b[address.y], c[address.z])), p.narrow);
}
