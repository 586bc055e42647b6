// Sums overlapping windows along one axis: [outer, windows, inner] for each tap gives [outer, dimension, inner].

struct Params {
    threads: u32,
    narrow: u32,
    has_bias: u32,
    dimension: u32,
    inner: u32,
    windows: u32,
    span: u32,
    stride: u32,
    dilation: u32,
    before: u32,
    steps: vec2<i32>,  // the source strides of a window and of a tap
    walks: array<Walk, 1>,  // the first tap of the first window, and the bias
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;
@group(0) @binding(2) var<storage, read> source: array<f32>;
@group(0) @binding(3) var<storage, read> bias: array<f32>;

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let address = locate(0u, i);
    let position = i / p.inner % p.dimension + p.before;
    let end = min(position / p.stride + 1u, p.windows);
    var sum = 0.0;
    for (var window = (max(position + p.stride, p.span) - p.span) / p.stride; window < end; window++) {
        let radius = position - window * p.stride;
        let tap = radius / p.dilation;
        if tap * p.dilation == radius {
            sum += source[address.x + i32(window) * p.steps.x + i32(tap) * p.steps.y];
        }
    }
    if p.has_bias != 0u { sum += bias[address.y]; }
    result[i] = f32_narrow(sum, p.narrow);
}
