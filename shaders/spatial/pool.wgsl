// Pooling over three spatial axes, z being the innermost. Missing leading axes have dimension 1.

struct Params {
    threads: u32,
    narrow: u32,
    storage_order: u32,  // the storage order of the indices
    count_include_pad: u32,
    power: f32,
    dimension: vec3<i32>,
    windows: vec3<u32>,
    kernel: vec3<i32>,
    stride: vec3<i32>,
    dilation: vec3<i32>,
    before: vec3<i32>,
    after: vec3<i32>,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<T>;
@group(0) @binding(2) var<storage, read> images: array<T>;
@group(0) @binding(3) var<storage, read_write> indices: array<int64>;

struct Window {
    image: i32,  // its offset in `images`
    origin: vec3<i32>,  // of tap 0, which may lie in the padding
    first: vec3<i32>,  // the first tap inside the image
    taps: vec3<i32>,  // the number of taps inside the image
}

// Counts the taps before `position`.
fn count_taps_before(origin: vec3<i32>, position: vec3<i32>) -> vec3<i32> {
    return min((max(position - origin, vec3(0)) + p.dilation - 1) / p.dilation, p.kernel);
}

fn get_window(i: u32) -> Window {
    let position = vec3(i / (p.windows.z * p.windows.y), i / p.windows.z, i) % p.windows;
    let origin = vec3<i32>(position) * p.stride - p.before;
    let first = count_taps_before(origin, vec3(0));
    let image = i32(i / (p.windows.x * p.windows.y * p.windows.z)) * get_volume(p.dimension);
    return Window(image, origin, first, count_taps_before(origin, p.dimension) - first);
}

fn get_tap_position(window: Window, tap: i32) -> vec3<i32> {
    return window.origin + (window.first + unflatten_offset(tap, window.taps)) * p.dilation;
}

fn load_element(window: Window, position: vec3<i32>) -> T {
    return images[window.image + flatten_cell(position, p.dimension)];
}

// Returns the position of the first maximum.
fn find_maximum(window: Window) -> vec3<i32> {
    var best = get_tap_position(window, 0);
    var largest = load_element(window, best);
    for (var tap = 1; tap < get_volume(window.taps); tap++) {
        let position = get_tap_position(window, tap);
        let value = load_element(window, position);
        if T_less(largest, value) {
            best = position;
            largest = value;
        }
    }
    return best;
}

fn load_maximum(window: Window, position: vec3<i32>) -> T {
    return select(T_lowest(p.narrow), load_element(window, position), get_volume(window.taps) > 0);
}

@compute @workgroup_size(GROUP_SIZE)
fn maximum(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let window = get_window(i);
    result[i] = load_maximum(window, find_maximum(window));
}

@compute @workgroup_size(GROUP_SIZE)
fn indexed_maximum(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let window = get_window(i);
    let position = find_maximum(window);
    result[i] = load_maximum(window, position);
    let offset = select(flatten_cell(position, p.dimension), flatten_cell(position.zyx, p.dimension.zyx), p.storage_order != 0u);
    indices[i] = int64_from_i32(window.image + offset);
}

@compute @workgroup_size(GROUP_SIZE)
fn average(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let window = get_window(i);
    var sum = 0.0;
    for (var tap = 0; tap < get_volume(window.taps); tap++) {
        sum += load_element(window, get_tap_position(window, tap));
    }
    let counted = select(window.taps, count_taps_before(window.origin, p.dimension + p.after), p.count_include_pad != 0u);
    result[i] = f32_narrow(sum / f32(get_volume(counted)), p.narrow);
}

@compute @workgroup_size(GROUP_SIZE)
fn norm(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let window = get_window(i);
    var sum = 0.0;
    for (var tap = 0; tap < get_volume(window.taps); tap++) {
        sum += f32_pow(abs(load_element(window, get_tap_position(window, tap))), p.power);
    }
    result[i] = f32_narrow(f32_pow(sum, 1.0 / p.power), p.narrow);
}
