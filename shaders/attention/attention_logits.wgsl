// Converts query-key products, [batch, heads, queries, keys], to the input of softmax.
// Each row gets an extra last column for the sink, whose weight multiplies no value.

struct Params {
    threads: u32,
    heads: u32,
    queries: u32,
    keys: u32,
    scale: f32,
    softcap: f32,  // 0 for none
    fill_value: f32,  // added where `mask` or `spans` excludes a key
    has_mask: u32,
    has_bias: u32,
    window: vec2<i32>,  // the attention window before and after the query's position
    mask_strides: vec4<i32>,
    bias_strides: vec4<i32>,
    offsets: vec2<i32>,  // of the mask and the bias
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> logits: array<f32>;
@group(0) @binding(2) var<storage, read> products: array<f32>;
@group(0) @binding(3) var<storage, read> mask: array<i32>;
@group(0) @binding(4) var<storage, read> bias: array<f32>;
@group(0) @binding(5) var<storage, read> sinks: array<f32>;  // by head
// Per batch entry: the key index of the first query, and the start and end of the keys that are not padding.
@group(0) @binding(6) var<storage, read> spans: array<array<i32, 3>>;

// Just above the default sink logit, so that only a row with every key excluded gives its weight to that sink.
const MIN_LOGIT = -0x1.fffffcp127f;

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let row = i / (p.keys + 1u);
    let address = vec4<i32>(vec4(row / p.queries / p.heads, row / p.queries % p.heads, row % p.queries, i % (p.keys + 1u)));
    if address.w == i32(p.keys) {
        logits[i] = sinks[address.y];
        return;
    }
    var logit = products[i - row] * p.scale;
    if p.softcap > 0.0 { logit = p.softcap * f32_tanh(logit / p.softcap); }
    let span = spans[address.x];
    let padding = address.w < span[1] || address.w >= span[2];
    let excluded = padding || (p.has_mask != 0u && mask[p.offsets.x + dot(address, p.mask_strides)] <= 0);
    let distance = address.w - address.z - span[0];
    if -distance > p.window.x || distance > p.window.y || (excluded && !is_finite(p.fill_value)) {
        logits[i] = f32_lowest(0u);
        return;
    }
    if excluded { logit += p.fill_value; }
    if p.has_bias != 0u { logit += bias[p.offsets.y + dot(address, p.bias_strides)]; }
    logits[i] = select(logit, max(logit, MIN_LOGIT), is_finite(logit));
}
