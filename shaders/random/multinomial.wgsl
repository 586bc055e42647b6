// Converts uniform numbers to classes, by a binary search in each row's cumulative probabilities.

struct Params {
    threads: u32,
    samples: u32,  // per row
    classes: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<u32>;
@group(0) @binding(2) var<storage, read> fractions: array<f32>;  // from 0 to below 1
@group(0) @binding(3) var<storage, read> cumulative: array<f32>;

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let row = i / p.samples * p.classes;
    let threshold = fractions[i] * cumulative[row + p.classes - 1u];
    var low = 0u;
    var high = p.classes - 1u;
    while low < high {
        let middle = (low + high) / 2u;
        if cumulative[row + middle] > threshold { high = middle; } else { low = middle + 1u; }
    }
    result[i] = low;
}
