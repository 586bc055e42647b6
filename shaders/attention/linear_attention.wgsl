// Linear attention. The columns of a head's state are independent, so a thread updates one column over many tokens.

struct Params {
    threads: u32,
    narrow: u32,
    first_token: u32,
    end_token: u32,
    tokens: u32,
    heads: u32,  // of the state
    query_heads: u32,
    key_heads: u32,
    output_heads: u32,
    key_size: u32,
    value_size: u32,
    decay_width: u32,  // 0 for none, as for beta
    beta_width: u32,
    has_trace: u32,
    scale: f32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;
@group(0) @binding(2) var<storage, read_write> state: array<f32>;  // [batch, heads, key_size, value_size]
@group(0) @binding(3) var<storage, read_write> trace: array<f32>;  // the state after each token
@group(0) @binding(4) var<storage, read> query: array<f32>;
@group(0) @binding(5) var<storage, read> key: array<f32>;
@group(0) @binding(6) var<storage, read> value: array<f32>;
@group(0) @binding(7) var<storage, read> decay: array<f32>;
@group(0) @binding(8) var<storage, read> beta: array<f32>;

fn get_decay_factor(token: u32, head: u32, row: u32) -> f32 {
    if p.decay_width == 0u { return 1.0; }
    return f32_exp(decay[token * p.decay_width + select(head * p.key_size + row, head, p.decay_width == p.heads)]);
}

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let column = i % p.value_size;
    let head = i / p.value_size % p.heads;
    let batch = i / p.value_size / p.heads;
    let top = (i - column) * p.key_size + column;
    let heads_per_state = p.output_heads / p.heads;
    for (var token = batch * p.tokens + p.first_token; token < batch * p.tokens + p.end_token; token++) {
        let k = (token * p.key_heads + head / (p.heads / p.key_heads)) * p.key_size;
        var retrieved = 0.0;
        for (var row = 0u; row < p.key_size; row++) {
            let decayed = state[top + row * p.value_size] * get_decay_factor(token, head, row);
            state[top + row * p.value_size] = decayed;
            retrieved += decayed * key[k + row];
        }
        var update = value[(token * p.heads + head) * p.value_size + column];
        if p.beta_width != 0u { update = beta[token * p.beta_width + head % p.beta_width] * (update - retrieved); }
        for (var row = 0u; row < p.key_size; row++) {
            let next = state[top + row * p.value_size] + key[k + row] * update;
            state[top + row * p.value_size] = next;
            if p.has_trace != 0u { trace[((token * p.heads + head) * p.key_size + row) * p.value_size + column] = next; }
        }
        for (var output_head = head * heads_per_state; output_head < (head + 1u) * heads_per_state; output_head++) {
            let q = (token * p.query_heads + output_head / (p.output_heads / p.query_heads)) * p.key_size;
            var sum = 0.0;
            for (var row = 0u; row < p.key_size; row++) { sum += query[q + row] * state[top + row * p.value_size]; }
            output[(token * p.output_heads + output_head) * p.value_size + column] = f32_narrow(p.scale * sum, p.narrow);
        }
    }
}
