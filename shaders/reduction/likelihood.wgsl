// Each sample's negative log likelihood, and the weight that it has in a mean.

struct Params {
    threads: u32,
    classes: u32,
    plane: u32,  // the samples in one entry of the batch
    has_ignore_index: u32,
    ignore_label: vec2<u32>,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<vec2<f32>>;
@group(0) @binding(2) var<storage, read> x: array<f32>;
@group(0) @binding(3) var<storage, read> labels: array<int64>;
@group(0) @binding(4) var<storage, read> weights: array<f32>;

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let label = labels[i];
    if p.has_ignore_index != 0u && int64_equal(label, p.ignore_label) {
        result[i] = vec2(0.0);
    } else if label.y != 0u || label.x >= p.classes {
        result[i] = vec2(get_nan());
    } else {
        let logarithm = x[(i / p.plane * p.classes + label.x) * p.plane + i % p.plane];
        result[i] = vec2(-logarithm, 1.0) * weights[label.x];
    }
}
