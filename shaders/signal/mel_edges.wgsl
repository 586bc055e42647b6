// The bins where MelWeightMatrix's triangles meet. They are evenly spaced in log(1 + hertz / 700), and end one step
// below the upper edge.

struct Params {
    threads: u32,
    fft_length: u32,
    sample_rate: u32,
    lowest: f32,  // in hertz
    highest: f32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<i32>;

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let base = 700.0 + p.lowest;
    let log_ratio = f32_log1p(divide_rounded(p.highest - p.lowest, base));
    let hertz = p.lowest + base * f32_expm1(log_ratio * divide_rounded(f32(i), f32(p.threads)));
    result[i] = i32(divide_rounded(f32(p.fft_length + 1u) * hertz, f32(p.sample_rate)));
}
