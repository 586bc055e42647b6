// Reads images [batch, channel, x, y, z] at given points [batch, point, axis]. Absent axes are the first ones.

const ZEROS = 0u;  // 1 repeats the border
const REFLECTION = 2u;

struct Params {
    threads: u32,
    narrow: u32,
    channels: u32,
    count: u32,  // points for each image
    rank: u32,
    mode: u32,
    padding: u32,
    margin: f32,  // the distance from the outermost element centers to the reflection planes
    dimension: vec3<i32>,
    taps: vec3<i32>,
    // From a point's coordinates to positions in elements.
    scale: vec3<f32>,
    shift: vec3<f32>,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<T>;
@group(0) @binding(2) var<storage, read> images: array<T>;
@group(0) @binding(3) var<storage, read> points: array<f32>;  // the innermost axis comes first

fn reflect_position(position: vec3<f32>) -> vec3<f32> {
    let width = max(vec3<f32>(p.dimension - 1) + 2.0 * p.margin, vec3(1e-6));
    let shifted = position + p.margin;
    return abs(shifted - 2.0 * width * round(shifted / (2.0 * width))) - p.margin;
}

fn get_source_position(i: u32) -> vec3<f32> {
    let point = (i / (p.count * p.channels) * p.count + i % p.count) * p.rank;
    let second = select(0.0, points[point + min(1u, p.rank - 1u)], p.rank > 1u);
    let third = select(0.0, points[point + p.rank - 1u], p.rank > 2u);
    return clamp(vec3(third, second, points[point]) * p.scale + p.shift, vec3(-1e9), vec3(1e9));
}

fn load_element(i: u32, cell: vec3<f32>) -> T {
    let moved = vec3<i32>(select(cell, round(reflect_position(cell)), p.padding == REFLECTION));
    let nearest = clamp(moved, vec3(0), p.dimension - 1);
    let value = images[i32(i / p.count) * get_volume(p.dimension) + flatten_cell(nearest, p.dimension)];
    return select(T(), value, p.padding != ZEROS || all(moved == nearest));
}

@compute @workgroup_size(GROUP_SIZE)
fn nearest(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    result[i] = load_element(i, round(get_source_position(i)));
}

@compute @workgroup_size(GROUP_SIZE)
fn filtered(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let position = get_source_position(i);
    let corner = floor(position) - vec3<f32>((p.taps - 1) / 2);
    var sum = 0.0;
    for (var tap = 0; tap < get_volume(p.taps); tap++) {
        let cell = corner + vec3<f32>(unflatten_offset(tap, p.taps));
        let distance = cell - position;
        let plane_weight = compute_filter_weight(p.mode, distance.x, -0.75) * compute_filter_weight(p.mode, distance.y, -0.75);
        sum += plane_weight * compute_filter_weight(p.mode, distance.z, -0.75) * load_element(i, cell);
    }
    result[i] = f32_narrow(sum, p.narrow);
}
