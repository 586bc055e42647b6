// Rotary embedding: rotates pairs of each head's leading elements by angles that depend on the token's position.

struct Params {
    threads: u32,
    narrow: u32,
    head_size: u32,
    pairs: u32,
    interleaved: u32,
    tokens: u32,
    token_stride: u32,
    batch_stride: u32,
    position_strides: vec2<u32>,  // by batch and by token
    advance: u32,  // 1 if `positions` holds only the first token's position
    cache_width: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;
@group(0) @binding(2) var<storage, read> x: array<f32>;
@group(0) @binding(3) var<storage, read> cosines: array<f32>;
@group(0) @binding(4) var<storage, read> sines: array<f32>;
@group(0) @binding(5) var<storage, read> positions: array<int64>;

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let column = i % p.head_size;
    if column >= 2u * p.pairs {
        result[i] = x[i];
        return;
    }
    let token = i / p.token_stride % p.tokens;
    let position = positions[dot(vec2(i / p.batch_stride, token), p.position_strides)].x + token * p.advance;
    let rotation = get_rotation(column);
    let angle = position * p.cache_width + rotation.pair;
    let partner = rotation.sign * x[i - column + rotation.partner];
    result[i] = f32_narrow(x[i] * cosines[angle] + partner * sines[angle], p.narrow);
}
