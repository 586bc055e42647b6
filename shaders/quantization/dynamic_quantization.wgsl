// Computes the scale and zero point that map a tensor's range, extended to include zero, to 8 bits.

struct Params {
    threads: u32,
    count: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> spans: array<vec2<f32>>;
@group(0) @binding(2) var<storage, read> input: array<f32>;
@group(0) @binding(3) var<storage, read_write> scale: array<f32>;
@group(0) @binding(4) var<storage, read_write> zero_point: array<u32>;

// Each thread finds the largest negative and positive magnitudes in its chunk of the input.
@compute @workgroup_size(GROUP_SIZE)
fn measure(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    var span = vec2(0.0);
    for (var address = i; address < p.count; address += p.threads) {
        let value = input[address];
        span = max(span, vec2(-value, value));
    }
    spans[i] = span;
}

@compute @workgroup_size(1)
fn fit() {
    var span = vec2(0.0);
    for (var address = 0u; address < p.count; address++) {
        span = max(span, spans[address]);
    }
    let width = span.x + span.y;
    scale[0] = select(divide_rounded(width, 255.0), 1.0, width == 0.0);
    zero_point[0] = u32(round(divide_rounded(span.x, scale[0])));
}
