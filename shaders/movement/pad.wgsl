// Pads a strided view. The host has already cropped it where pads are negative.

const CONSTANT = 0u;
const EDGE = 1u;
const WRAP = 2u;  // any other mode reflects

struct Params {
    threads: u32,
    mode: u32,
    rank: i32,
    offset: i32,
    axes: array<vec4<i32>, 8>,  // per axis: output dimension, leading padding, input dimension, input stride
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<T>;
@group(0) @binding(2) var<storage, read> data: array<T>;
@group(0) @binding(3) var<storage, read> fill_value: array<T>;

// Never negative, unlike `%`.
fn floor_modulo(a: i32, period: i32) -> i32 {
    let remainder = i32(u32(select(a, -1 - a, a < 0)) % u32(period));
    return select(remainder, period - 1 - remainder, a < 0);
}

// Maps a position in the padding to the position in the data that it repeats.
fn map_padding_position(position: i32, dimension: i32) -> i32 {
    if p.mode == EDGE { return clamp(position, 0, dimension - 1); }
    if p.mode == WRAP { return floor_modulo(position, dimension); }
    let period = max(2 * (dimension - 1), 1);
    let phase = floor_modulo(position, period);
    return min(phase, period - phase);
}

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    var remainder = i;
    var address = p.offset;
    for (var number = p.rank - 1; number >= 0; number--) {
        let axis = p.axes[number];
        var outer = 0u;
        if number > 0 { outer = remainder / u32(axis.x); }
        var position = i32(remainder - outer * u32(axis.x)) - axis.y;
        remainder = outer;
        if position < 0 || position >= axis.z {
            if p.mode == CONSTANT {
                result[i] = fill_value[0];
                return;
            }
            position = map_padding_position(position, axis.z);
        }
        address += position * axis.w;
    }
    result[i] = data[address];
}
