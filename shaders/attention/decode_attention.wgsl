// GroupQueryAttention on one new token. The first workgroups each rotate one query head and its new key, and attend by an
// online softmax. The others copy the past KV cache to the present one. Addresses in the caches count quads.
// THREADS is the workgroup size, at least the quads of a head.

struct Params {
    workgroups: u32,
    narrow: u32,
    batch_size: u32,
    heads: u32,
    kv_heads: u32,
    quads: u32,  // per head
    past_length: u32,
    capacity: u32,  // the length of the present cache
    window: u32,  // the number of keys attended, including the new one
    scale: f32,
    softcap: f32,  // 0 for none
    has_sinks: u32,
    has_bias: u32,
    pairs: u32,  // the pairs of a head that are rotated
    interleaved: u32,
    max_position: i32,
    bias_view: vec4<i32>,  // the offset, and the strides of batch, head and key
    views: array<vec4<i32>, 3>,  // of q, k and v: the offset, the batch stride and the element stride
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read_write> present_key: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read_write> present_value: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read> q: array<f32>;
@group(0) @binding(5) var<storage, read> k: array<f32>;
@group(0) @binding(6) var<storage, read> v: array<f32>;
@group(0) @binding(7) var<storage, read> past_key: array<vec4<f32>>;
@group(0) @binding(8) var<storage, read> past_value: array<vec4<f32>>;
@group(0) @binding(9) var<storage, read> positions: array<i32>;  // seqlens_k
@group(0) @binding(10) var<storage, read> cosines: array<f32>;
@group(0) @binding(11) var<storage, read> sines: array<f32>;
@group(0) @binding(12) var<storage, read> bias: array<f32>;
@group(0) @binding(13) var<storage, read> sinks: array<f32>;

const QUERY = 0u;
const KEY = 1u;
const VALUE = 2u;

var<workgroup> token: array<array<f32, 256>, 3>;  // this head's query, key and value

// The keys and values of one KV head: `position` of them from `past` on, and then the new token's.
struct Cache { past: u32, present: u32, position: u32 }

fn get_cache(batch: u32, kv_head: u32) -> Cache {
    let head_start = (batch * p.kv_heads + kv_head) * p.quads;
    return Cache(head_start * p.past_length, head_start * p.capacity, u32(clamp(positions[batch], 0, p.max_position)));
}

// Skips the new token's row, which `attend` writes.
fn copy_cache(i: u32) {
    let head = i / (p.capacity * p.quads);
    if head >= p.batch_size * p.kv_heads { return; }
    let cache = get_cache(head / p.kv_heads, head % p.kv_heads);
    let offset = i - cache.present;
    if offset / p.quads == cache.position { return; }
    var key = vec4(0.0);
    var value = vec4(0.0);
    if offset / p.quads < cache.position {
        key = past_key[cache.past + offset];
        value = past_value[cache.past + offset];
    }
    present_key[i] = key;
    present_value[i] = value;
}

fn load_input(part: u32, batch: u32, index: u32) -> f32 {
    let address = dot(p.views[part].xyz, vec3(1, i32(batch), i32(index)));
    if part == QUERY { return q[address]; }
    if part == KEY { return k[address]; }
    return v[address];
}

fn load_rotated(part: u32, batch: u32, head: u32, column: u32, position: u32) -> f32 {
    let start = 4u * p.quads * head;
    let value = load_input(part, batch, start + column);
    if part == VALUE || column >= 2u * p.pairs { return value; }
    let rotation = get_rotation(column);
    let angle = position * p.pairs + rotation.pair;
    let partner = rotation.sign * load_input(part, batch, start + rotation.partner);
    return f32_narrow(value * cosines[angle] + partner * sines[angle], p.narrow);
}

fn get_token_quad(part: u32, quad: u32) -> vec4<f32> {
    let i = 4u * quad;
    return vec4(token[part][i], token[part][i + 1u], token[part][i + 2u], token[part][i + 3u]);
}

fn load_key(cache: Cache, key: u32, quad: u32) -> vec4<f32> {
    if key < cache.position { return past_key[cache.past + key * p.quads + quad]; }
    return get_token_quad(KEY, quad);
}

fn load_value(cache: Cache, key: u32, quad: u32) -> vec4<f32> {
    if key < cache.position { return past_value[cache.past + key * p.quads + quad]; }
    return get_token_quad(VALUE, quad);
}

fn compute_logit(batch: u32, head: u32, cache: Cache, key: u32) -> f32 {
    var products = vec4(0.0);
    var quad = 0u;
    // Four independent loads an iteration hide a GPU's memory latency.
    for (; key < cache.position && quad + 4u <= p.quads; quad += 4u) {
        let i = cache.past + key * p.quads + quad;
        products += (get_token_quad(QUERY, quad) * past_key[i] + get_token_quad(QUERY, quad + 1u) * past_key[i + 1u])
            + (get_token_quad(QUERY, quad + 2u) * past_key[i + 2u] + get_token_quad(QUERY, quad + 3u) * past_key[i + 3u]);
    }
    for (; quad < p.quads; quad++) { products += get_token_quad(QUERY, quad) * load_key(cache, key, quad); }
    var logit = (products.x + products.y + products.z + products.w) * p.scale;
    if p.softcap > 0.0 { logit = p.softcap * f32_tanh(logit / p.softcap); }
    if p.has_bias != 0u { logit += bias[dot(p.bias_view, vec4(1, i32(batch), i32(head), i32(key)))]; }
    return logit;
}

// A softmax over some keys: their maximum logit, and the weights and weighted values relative to it.
struct Softmax { values: vec4<f32>, maximum: f32, weight: f32 }

const LOWEST_FINITE = -0x1.fffffep127f;

fn merge_softmax(a: Softmax, b: Softmax) -> Softmax {
    let decay = f32_exp(-abs(a.maximum - b.maximum));
    let factors = select(vec2(1.0, decay), vec2(decay, 1.0), a.maximum < b.maximum);
    return Softmax(
        a.values * factors.x + b.values * factors.y,
        max(a.maximum, b.maximum),
        a.weight * factors.x + b.weight * factors.y,
    );
}

// Of four keys, whose values are the columns of `values`.
fn compute_softmax(values: mat4x4<f32>, key_logits: vec4<f32>) -> Softmax {
    let maximum = max(max(max(key_logits.x, key_logits.y), max(key_logits.z, key_logits.w)), LOWEST_FINITE);
    let shifted = key_logits - maximum;
    let weights = vec4(f32_exp(shifted.x), f32_exp(shifted.y), f32_exp(shifted.z), f32_exp(shifted.w));
    return Softmax(values * weights, maximum, dot(weights, vec4(1.0)));
}

var<workgroup> logits: array<f32, THREADS>;
var<workgroup> partial_results: array<Softmax, THREADS>;

// For each run of THREADS keys, a thread computes one logit, and then one quad of the result over a part of the run.
fn attend(batch: u32, head: u32, thread: u32) {
    let group_size = p.heads / p.kv_heads;
    let cache = get_cache(batch, head / group_size);
    let head_size = 4u * p.quads;
    for (var i = thread; i < 3u * head_size; i += THREADS) {
        let part = i / head_size;
        let part_head = select(head / group_size, head, part == QUERY);
        token[part][i % head_size] = load_rotated(part, batch, part_head, i % head_size, cache.position);
    }
    workgroupBarrier();
    if head % group_size == 0u && thread < p.quads {
        let address = cache.present + cache.position * p.quads + thread;
        present_key[address] = get_token_quad(KEY, thread);
        present_value[address] = get_token_quad(VALUE, thread);
    }
    let end = cache.position + 1u;
    let parts = THREADS / p.quads;
    let quad = thread % p.quads;
    var softmax = Softmax(vec4(0.0), LOWEST_FINITE, 0.0);
    for (var start = end - min(p.window, end); start < end; start += THREADS) {
        if start + thread < end { logits[thread] = compute_logit(batch, head, cache, start + thread); }
        workgroupBarrier();
        var n = thread / p.quads;
        let count = min(THREADS, end - start);
        for (; n + 3u * parts < min(count, cache.position - start); n += 4u * parts) {
            let keys = n + parts * vec4(0u, 1u, 2u, 3u);
            let address = cache.past + (start + keys) * p.quads + quad;
            let values = mat4x4(
                past_value[address.x], past_value[address.y], past_value[address.z], past_value[address.w],
            );
            let key_logits = vec4(logits[keys.x], logits[keys.y], logits[keys.z], logits[keys.w]);
            softmax = merge_softmax(softmax, compute_softmax(values, key_logits));
        }
        for (; n < count; n += parts) {
            softmax = merge_softmax(softmax, Softmax(load_value(cache, start + n, quad), logits[n], 1.0));
        }
        workgroupBarrier();
    }
    partial_results[thread] = softmax;
    workgroupBarrier();
    if thread >= p.quads { return; }
    for (var part = 1u; part < parts; part++) { softmax = merge_softmax(softmax, partial_results[part * p.quads + quad]); }
    if p.has_sinks != 0u { softmax = merge_softmax(softmax, Softmax(vec4(0.0), sinks[head], 1.0)); }
    let y = softmax.values / max(softmax.weight, 1.0);  // the weight is below 1 only if the bias excludes every key
    result[(batch * p.heads + head) * p.quads + quad] = vec4(
        f32_narrow(y.x, p.narrow), f32_narrow(y.y, p.narrow), f32_narrow(y.z, p.narrow), f32_narrow(y.w, p.narrow),
    );
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = get_group_index(id);
    if group < p.batch_size * p.heads {
        attend(group / p.heads, group % p.heads, thread);
    } else if group < p.workgroups {
        copy_cache((group - p.batch_size * p.heads) * THREADS + thread);
    }
}
