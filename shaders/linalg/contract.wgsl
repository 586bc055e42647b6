// Contraction of two strided views, with one output per thread. Used by matrix products and convolutions.

struct Params {
    threads: u32,
    narrow: u32,
    has_bias: u32,
    outputs: u32,
    depth: u32,  // the number of terms in a sum
    part_depth: u32,  // longer sums are split into parts, whose results are stored consecutively
    walks: array<Walk, 2>,  // a, b and bias along the outputs; a and b along a sum
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<T>;
@group(0) @binding(2) var<storage, read> a: array<T>;
@group(0) @binding(3) var<storage, read> b: array<T>;
@group(0) @binding(4) var<storage, read> bias: array<T>;

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let part = i / p.outputs;
    let start = locate(0u, i - part * p.outputs);
    let end = min((part + 1u) * p.part_depth, p.depth);
    let inner = p.walks[1][1];
    let run = max(u32(inner.w), 1u);
    var sum = T();
    for (var k = part * p.part_depth; k < end;) {
        var address = start.xy + locate(1u, k).xy;
        for (let stop = min((k / run + 1u) * run, end); k < stop; k++) {
            sum = T_add(sum, T_mul(a[address.x], b[address.y]));
            address += inner.xy;
        }
    }
    if p.has_bias != 0u { sum = T_add(sum, bias[start.z]); }
    result[i] = T_narrow(sum, p.narrow);
}
