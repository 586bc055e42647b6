// Normalizes each row by its summary statistics. KIND is `softmax` or `moments`.
// INPUT is `plain` for `x`, or `residual` for `x + skip`.
// `summarize` computes a summary of each thread's chunk, and `main` merges them. Short rows need only `main`.
// `grouped` does both in one dispatch, with one thread group per row.

struct Params {
    threads: u32,
    narrow: u32,
    parts: u32,
    group_size: u32,
    width: u32,
    interleave_rows: u32,
    logarithm: u32,
    centered: u32,
    scaled: u32,
    has_bias: u32,
    has_sums: u32,
    epsilon: f32,
    walks: array<Walk, 2>,  // x and the result, scale, bias
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;
@group(0) @binding(2) var<storage, read_write> statistics: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read> x: array<f32>;
@group(0) @binding(4) var<storage, read> partials: array<vec4<f32>>;
@group(0) @binding(5) var<storage, read> scale: array<f32>;
@group(0) @binding(6) var<storage, read> bias: array<f32>;
@group(0) @binding(7) var<storage, read> skip: array<f32>;
@group(0) @binding(8) var<storage, read_write> sums: array<f32>;

fn plain_load(address: i32) -> f32 { return x[address]; }
fn plain_store(address: i32, value: f32) {}
fn residual_load(address: i32) -> f32 { return x[address] + skip[address]; }
fn residual_store(address: i32, value: f32) {
    if p.has_sums != 0u { sums[address] = f32_narrow(value, p.narrow); }
}

// A summary is the maximum, and the sum of exp(x - maximum) without the maximum's own 1, which would absorb small terms.
fn softmax_start(value: f32) -> vec4<f32> { return vec4(value, 0.0, 0.0, 0.0); }
fn softmax_merge(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> {
    let sums = select(vec2(a.y, b.y), vec2(b.y, a.y), a.x < b.x);
    return vec4(f32_max(a.x, b.x), sums.x + (sums.y + 1.0) * compute_decay(a.x, b.x), 0.0, 0.0);
}
// The maximum, the sum's reciprocal and logarithm, and the logarithm of the sum of exp(x).
fn softmax_finish(row: vec4<f32>) -> vec4<f32> {
    let logarithm = f32_log1p(row.y);
    return vec4(row.x, 1.0 / (1.0 + row.y), logarithm, row.x + logarithm);
}
fn softmax_apply(row: vec4<f32>, input: f32, address: vec3<i32>) -> f32 {
    let shifted = input - row.x;
    // The minimum changes nothing, but keeps a compiler from adding the logarithm to a large maximum first.
    return select(exp(shifted) * row.y, f32_min(shifted, 0.0) - row.z, p.logarithm != 0u);
}

// A summary is the mean, the sum of squared deviations from it, and the count.
fn moments_start(value: f32) -> vec4<f32> { return vec4(value, 0.0, 1.0, 0.0); }
fn moments_merge(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> {
    let count = a.z + b.z;
    let distance = b.x - a.x;
    let shift = distance * (b.z / count);
    return vec4(a.x + shift, a.y + b.y + distance * shift * a.z, count, 0.0);
}
// The center, the inverse standard deviation, and the variance.
fn moments_finish(row: vec4<f32>) -> vec4<f32> {
    let centered = p.centered != 0u;
    let variance = row.y / row.z + select(row.x * row.x, 0.0, centered);
    return vec4(select(0.0, row.x, centered), inverseSqrt(variance + p.epsilon), variance, 0.0);
}
fn moments_apply(row: vec4<f32>, input: f32, address: vec3<i32>) -> f32 {
    var value = (input - row.x) * row.y;
    if p.scaled != 0u { value *= scale[address.y]; }
    if p.has_bias != 0u { value += bias[address.z]; }
    return value;
}

fn summarize_chunk(chunk: Chunk) -> vec4<f32> {
    var summary = KIND_start(INPUT_load(locate_in_chunk(chunk, chunk.part).x));
    for (var k = chunk.part + p.parts; k < p.width; k += p.parts) {
        summary = KIND_merge(summary, KIND_start(INPUT_load(locate_in_chunk(chunk, k).x)));
    }
    return summary;
}

fn rescale(chunk: Chunk, summary: vec4<f32>) {
    let row = KIND_finish(summary);
    if chunk.part == 0u { statistics[chunk.row] = row; }
    for (var k = chunk.part; k < p.width; k += p.parts) {
        let address = locate_in_chunk(chunk, k);
        let input = INPUT_load(address.x);
        INPUT_store(address.x, input);
        result[address.x] = f32_narrow(KIND_apply(row, input, address), p.narrow);
    }
}

@compute @workgroup_size(GROUP_SIZE)
fn summarize(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let chunk = get_chunk(i);
    statistics[get_chunk_slot(chunk)] = summarize_chunk(chunk);
}

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let chunk = get_chunk(i);
    var summary: vec4<f32>;
    if p.parts == 1u {
        summary = summarize_chunk(chunk);
    } else {
        summary = partials[chunk.row * p.parts];
        for (var part = 1u; part < p.parts; part++) {
            summary = KIND_merge(summary, partials[chunk.row * p.parts + part]);
        }
    }
    rescale(chunk, summary);
}

alias Summary = vec4<f32>;
fn merge_summaries(a: Summary, b: Summary) -> Summary { return KIND_merge(a, b); }

@compute @workgroup_size(GROUPED_WORKGROUP_SIZE)
fn grouped(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let i = get_grouped_thread(group, lane);
    let chunk = get_grouped_chunk(i);
    let summary = reduce_group(lane, summarize_chunk(chunk));
    if i < p.threads { rescale(chunk, summary); }
}
