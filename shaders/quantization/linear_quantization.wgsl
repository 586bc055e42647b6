// QuantizeLinear and DequantizeLinear. Integer codes have at most 16 bits or are signed, so they all fit i32.
// CODE is i32, or f32 for the small float types, which minifloat.wgsl then rounds to.

struct Params {
    threads: u32,
    narrow: u32,
    has_zero_point: u32,
    // The input as [outer, dimension, inner]. A dimension of 0 selects one scale for the whole tensor.
    dimension: u32,
    inner: u32,
    block_size: u32,
    // The strides of the scales for outer, the block and inner.
    steps: vec3<u32>,
    code_range: vec2<f32>,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<R>;
@group(0) @binding(2) var<storage, read> input: array<T>;
@group(0) @binding(3) var<storage, read> scales: array<f32>;
@group(0) @binding(4) var<storage, read> zero_points: array<CODE>;

fn get_scale_index(i: u32) -> u32 {
    if p.dimension == 0u { return 0u; }
    let row = i / p.inner;
    return dot(vec3(row / p.dimension, row % p.dimension / p.block_size, i % p.inner), p.steps);
}

fn load_zero_point(address: u32) -> CODE { return select(CODE(), zero_points[address], p.has_zero_point != 0u); }

fn i32_shift_code(quotient: f32, zero_point: i32) -> i32 {
    return i32(clamp(round(quotient) + f32(zero_point), p.code_range.x, p.code_range.y));
}
fn f32_shift_code(quotient: f32, zero_point: f32) -> f32 { return select(quotient + zero_point, quotient, zero_point == 0.0); }

@compute @workgroup_size(GROUP_SIZE)
fn quantize(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let address = get_scale_index(i);
    result[i] = CODE_shift_code(divide_rounded(input[i], scales[address]), load_zero_point(address));
}

@compute @workgroup_size(GROUP_SIZE)
fn dequantize(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let address = get_scale_index(i);
    result[i] = f32_narrow(f32(input[i] - load_zero_point(address)) * scales[address], p.narrow);
}
