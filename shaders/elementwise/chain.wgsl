// Runs several elementwise maps in one dispatch, on four elements a thread. fusion.py writes BODY, which calls
// one copy of a function in chain_links.wgsl for each operand, step and result.

struct Params {
    threads: u32,
    size: u32,
    steps: array<vec4<f32>, 16>,  // alpha, beta and narrow
    operands: array<vec4<i32>, 3>,  // each operand's offset, or a constant's bits
    walks: array<Walk, 4>,
}

@group(0) @binding(0) var<uniform> p: Params;

// Returns the addresses of the four elements from `first` in a view. Past the end, the last element repeats.
fn locate_quad(which: u32, first: u32) -> vec4<i32> {
    let inner = p.walks[which][1];
    let address = locate(which, first).x;
    if first % u32(inner.w) + 3u < u32(inner.w) { return address + inner.x * vec4(0, 1, 2, 3); }
    var addresses = vec4(address);
    for (var n = 1u; n < 4u; n++) { addresses = vec4(addresses.yzw, locate(which, min(first + n, p.size - 1u)).x); }
    return addresses;
}

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let sequential = i32(4u * i) + vec4(0, 1, 2, 3);
    BODY
}
