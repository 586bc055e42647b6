// Random numbers from Philox4x32-10 (Salmon et al., 2011). An element's counter is its index and the node's call count.

struct Params {
    threads: u32,
    narrow: u32,
    offset: f32,  // the lower bound, or the mean
    scale: f32,  // the width of the range, or the standard deviation
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;
@group(0) @binding(2) var<storage, read> state: array<u32>;  // two words of the seed, and the call count

fn generate_bits(index: u32) -> vec4<u32> {
    var counter = vec4(index, state[2], 0u, 0u);
    var key = vec2(state[0], state[1]);
    for (var n = 0; n < 10; n++) {
        let a = multiply_wide(0xd2511f53u, counter.x);
        let b = multiply_wide(0xcd9e8d57u, counter.z);
        counter = vec4(b.y ^ counter.y ^ key.x, b.x, a.y ^ counter.w ^ key.y, a.x);
        key += vec2(0x9e3779b9u, 0xbb67ae85u);
    }
    return counter;
}

@compute @workgroup_size(GROUP_SIZE)
fn uniform_range(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let fraction = f32(generate_bits(i).x >> 8u) * 0x1p-24f;
    result[i] = f32_narrow(p.offset + p.scale * fraction, p.narrow);
}

// The Box-Muller transform.
@compute @workgroup_size(GROUP_SIZE)
fn normal(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let bits = generate_bits(i);
    let radius = sqrt(max(-2.0 * f32_log((f32(bits.x) + 0.5) * 0x1p-32f), 0.0));
    result[i] = f32_narrow(p.offset + p.scale * radius * compute_turn_sincos(bits.y >> 8u, 1u << 24u).x, p.narrow);
}
