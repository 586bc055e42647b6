// The passes of a mixed-radix Stockham transform, over rows of complex numbers.

struct Params {
    threads: u32,
    length: u32,
    // For `roots`: the sign of the angles, and whether they grow with the square of the index.
    direction: f32,
    chirp: u32,
    // For `combine`: the length of the transforms so far, how many it joins, and the outputs kept of a row.
    done: u32,
    radix: u32,
    kept: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<vec2<f32>>;
@group(0) @binding(2) var<storage, read> input: array<vec2<f32>>;
@group(0) @binding(3) var<storage, read> twiddles: array<vec2<f32>>;

// The unit vectors at i / length turns, or at i² / length.
@compute @workgroup_size(GROUP_SIZE)
fn roots(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let part = uint64_rem(multiply_wide(i, select(1u, i, p.chirp != 0u)), uint64(p.length, 0u)).x;
    result[i] = compute_turn_sincos(part, p.length) * vec2(1.0, p.direction);
}

@compute @workgroup_size(GROUP_SIZE)
fn combine(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let column = i % p.kept;
    let joined = p.done * p.radix;
    let first = i / p.kept * p.length + column / joined * p.done + column % p.done;
    let stride = p.length / p.radix;
    let angle_step = column % joined * (p.length / joined);
    var total = vec2(0.0);
    var angle = 0u;
    for (var term = 0u; term < p.radix; term++) {
        total += multiply_complex(input[first + term * stride], twiddles[angle]);
        angle += angle_step;
        angle -= select(0u, p.length, angle >= p.length);
    }
    result[i] = total;
}
