// Pools each region of interest into a grid of bins. Vectors are (x, y).

struct Params {
    threads: u32,
    narrow: u32,
    batch_size: i32,
    channels: u32,
    samples: i32,  // along each axis of a bin; 0 adapts to its size
    take_maximum: u32,
    scale: f32,
    shift: f32,
    min_size: f32,
    dimension: vec2<i32>,
    bins: vec2<u32>,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;
@group(0) @binding(2) var<storage, read> images: array<f32>;
@group(0) @binding(3) var<storage, read> boxes: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read> batch_indices: array<i32>;

fn get_region(i: u32) -> u32 { return i / (p.bins.x * p.bins.y * p.channels); }
fn get_bin(i: u32) -> vec2<u32> { return vec2(i, i / p.bins.x) % p.bins; }

fn load_element(i: u32, cell: vec2<i32>) -> f32 {
    let batch = clamp(batch_indices[get_region(i)], 0, p.batch_size - 1);
    let image = batch * i32(p.channels) + i32(i / (p.bins.x * p.bins.y) % p.channels);
    return images[(image * p.dimension.y + cell.y) * p.dimension.x + cell.x];
}

// Returns the four weighted neighbors of `position`, or zeros if it is more than one element outside the image.
fn weight_neighbors(i: u32, position: vec2<f32>) -> vec4<f32> {
    if any(position < vec2(-1.0)) || any(position > vec2<f32>(p.dimension)) { return vec4(0.0); }
    let inside = clamp(position, vec2(0.0), vec2<f32>(p.dimension - 1));
    let low = vec2<i32>(inside);
    let high = min(low + 1, p.dimension - 1);
    let far = inside - vec2<f32>(low);
    let near = 1.0 - far;
    let values = vec4(load_element(i, low), load_element(i, vec2(high.x, low.y)), load_element(i, vec2(low.x, high.y)), load_element(i, high));
    return values * vec4(near.x * near.y, far.x * near.y, near.x * far.y, far.x * far.y);
}

@compute @workgroup_size(GROUP_SIZE)
fn align(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let corners = boxes[get_region(i)] * p.scale - p.shift;
    let size = max(corners.zw - corners.xy, vec2(p.min_size));
    let adapted = (vec2<i32>(ceil(size)) + vec2<i32>(p.bins) - 1) / vec2<i32>(p.bins);
    let samples = max(select(adapted, vec2(p.samples), p.samples > 0), vec2(0));
    let count = samples.x * samples.y;
    var sum = 0.0;
    var largest = 0.0;
    for (var k = 0; k < count; k++) {
        let within = (vec2<f32>(vec2(k % samples.x, k / samples.x)) + 0.5) / vec2<f32>(samples);
        let parts = weight_neighbors(i, corners.xy + (vec2<f32>(get_bin(i)) + within) * size / vec2<f32>(p.bins));
        let top = max(max(parts.x, parts.y), max(parts.z, parts.w));
        sum += parts.x + parts.y + parts.z + parts.w;
        largest = select(max(largest, top), top, k == 0);
    }
    result[i] = f32_narrow(select(sum / f32(max(count, 1)), largest, p.take_maximum != 0u), p.narrow);
}

@compute @workgroup_size(GROUP_SIZE)
fn maximum(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let scaled = boxes[get_region(i)] * p.scale;
    let corners = vec4<i32>(scaled + 0.5 * sign(scaled));  // halves round away from zero
    let size = vec2<u32>(max(corners.zw - corners.xy + 1, vec2(1)));
    let first = max(corners.xy + vec2<i32>(get_bin(i) * size / p.bins), vec2(0));
    let end = min(corners.xy + vec2<i32>(((get_bin(i) + 1u) * size + p.bins - 1u) / p.bins), p.dimension);
    var largest = f32_lowest(0u);
    for (var y = first.y; y < end.y; y++) {
        for (var x = first.x; x < end.x; x++) {
            largest = max(largest, load_element(i, vec2(x, y)));
        }
    }
    result[i] = select(0.0, largest, all(first < end));
}
