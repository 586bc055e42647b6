// Multiplies each token by the weights of the groups that are chosen for it.

struct Params {
    threads: u32,
    depth: u32,
    columns: u32,
    choices: u32,  // for each token
    group_count: i32,
    offset: i32,
    strides: vec3<i32>,  // of the weights: group, depth and column
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;
@group(0) @binding(2) var<storage, read> tokens: array<f32>;
@group(0) @binding(3) var<storage, read> weights: array<f32>;
@group(0) @binding(4) var<storage, read> groups: array<i32>;

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let choice = i / p.columns;
    let token = choice / p.choices * p.depth;
    let column = p.offset + normalize_index(groups[choice], p.group_count) * p.strides.x + i32(i % p.columns) * p.strides.z;
    var sum = 0.0;
    for (var k = 0u; k < p.depth; k++) {
        sum += tokens[token + k] * weights[column + i32(k) * p.strides.y];
    }
    result[i] = sum;
}
