// Resizes one axis of [outer, dimension, inner]. Positions are 32.32 fixed point, since a float quotient may round
// to the wrong integer at a tie.

struct Params {
    threads: u32,
    narrow: u32,
    dimension: i32,
    resized: u32,
    inner: u32,
    start: vec2<u32>,
    step: vec2<u32>,
    rounding: vec2<u32>,  // added before the fraction is dropped, for the nearest element
    inside: vec2<u32>,  // the first output that is not extrapolated, and the one after the last
    extrapolation: f32,
    mode: u32,
    cubic_coefficient: f32,
    filter_scale: f32,  // below 1 it widens the filter, for antialiasing
    radius: i32,  // the number of taps in each direction
    exclude_outside: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<T>;
@group(0) @binding(2) var<storage, read> source: array<T>;

fn get_output_index(i: u32) -> u32 { return i / p.inner % p.resized; }
fn is_inside(i: u32) -> bool { return get_output_index(i) >= p.inside.x && get_output_index(i) < p.inside.y; }
fn get_source_position(i: u32) -> int64 { return int64_add(p.start, int64_mul(p.step, int64(get_output_index(i), 0u))); }

fn load_element(i: u32, index: i32) -> T {
    let outer = i / (p.inner * p.resized);
    return source[(outer * u32(p.dimension) + u32(clamp(index, 0, p.dimension - 1))) * p.inner + i % p.inner];
}

@compute @workgroup_size(GROUP_SIZE)
fn nearest(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let index = i32(int64_add(get_source_position(i), p.rounding).y);
    result[i] = select(T_narrow(T_from_f32(p.extrapolation), p.narrow), load_element(i, index), is_inside(i));
}

@compute @workgroup_size(GROUP_SIZE)
fn filtered(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let position = get_source_position(i);
    let fraction = f32(position.x) * 0x1p-32f;
    var sum = 0.0;
    var weights = 0.0;
    for (var tap = 1 - p.radius; tap <= p.radius; tap++) {
        let index = i32(position.y) + tap;
        if p.exclude_outside == 0u || (index >= 0 && index < p.dimension) {
            let weight = compute_filter_weight(p.mode, (f32(tap) - fraction) * p.filter_scale, p.cubic_coefficient);
            sum += weight * load_element(i, index);
            weights += weight;
        }
    }
    result[i] = f32_narrow(select(p.extrapolation, sum / weights, is_inside(i)), p.narrow);
}
