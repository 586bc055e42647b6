// Windows and mel filters.

struct Params {
    threads: u32,
    period: u32,
    coefficients: vec3<f32>,
    bands: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;
// Band b rises from the bin edges[b], peaks at the next edge and falls to the one after.
@group(0) @binding(2) var<storage, read> edges: array<i32>;

@compute @workgroup_size(GROUP_SIZE)
fn cosine_window(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let cosine = compute_turn_sincos(i % p.period, p.period).x;
    let value = dot(p.coefficients, vec3(1.0, -cosine, 2.0 * cosine * cosine - 1.0));
    result[i] = select(value, get_nan(), p.period == 0u);
}

@compute @workgroup_size(GROUP_SIZE)
fn mel_triangles(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let bin = i32(i / p.bands);
    let band = i % p.bands;
    let peak = edges[band + 1u];
    let radius = abs(edges[select(band, band + 2u, bin > peak)] - peak);
    let height = radius - abs(bin - peak);
    result[i] = select(select(0.0, f32(height) / f32(radius), height > 0), 1.0, bin == peak);
}
