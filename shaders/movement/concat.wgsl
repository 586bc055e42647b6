// Concatenates up to four inputs, each viewed as rows that start at the axis. More inputs take more dispatches.

struct Params {
    threads: u32,
    first_column: u32,  // where these inputs start in a row of the result
    result_width: u32,
    ends: vec4<u32>,  // the column at which each input ends; an empty one ends where it starts
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<T>;
@group(0) @binding(2) var<storage, read> input0: array<T>;
@group(0) @binding(3) var<storage, read> input1: array<T>;
@group(0) @binding(4) var<storage, read> input2: array<T>;
@group(0) @binding(5) var<storage, read> input3: array<T>;

fn load_element(slot: u32, index: u32) -> T {
    switch slot {
        case 0u: { return input0[index]; }
        case 1u: { return input1[index]; }
        case 2u: { return input2[index]; }
        default: { return input3[index]; }
    }
}

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let row = i / p.ends.w;
    let column = i % p.ends.w;
    var slot = 0u;
    var start = 0u;
    while column >= p.ends[slot] {
        start = p.ends[slot];
        slot++;
    }
    let value = load_element(slot, row * (p.ends[slot] - start) + column - start);
    result[row * p.result_width + p.first_column + column] = value;
}
