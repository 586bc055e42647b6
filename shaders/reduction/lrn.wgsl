// Local response normalization: divides each element by a power of the sum of squares in a window of channels.

struct Params {
    threads: u32,
    narrow: u32,
    channels: u32,
    plane: u32,  // the elements in one channel of one image
    size: u32,
    alpha: f32,
    beta: f32,
    bias: f32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;
@group(0) @binding(2) var<storage, read> x: array<f32>;

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let channel = i / p.plane % p.channels;
    let first = i - min(channel, (p.size - 1u) / 2u) * p.plane;
    let last = i + min(p.channels - 1u - channel, p.size / 2u) * p.plane;
    var squares = 0.0;
    for (var address = first; address <= last; address += p.plane) {
        squares += x[address] * x[address];
    }
    result[i] = f32_narrow(x[i] * pow(p.bias + p.alpha / f32(p.size) * squares, -p.beta), p.narrow);
}
