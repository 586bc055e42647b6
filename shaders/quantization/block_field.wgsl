// Reads one field for each element of each packed block: it collects the field's bits, and decodes them.

struct Params {
    threads: u32,
    elements: u32,  // in a block
    block_bytes: u32,
    width: u32,  // in bits; a field of 16 or 32 is a float, and any other selects a row of `table`
    lanes: u32,  // the row length of `table`; consecutive elements read consecutive columns
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;
@group(0) @binding(2) var<storage, read> bytes: array<u32>;
// The bit positions of each element's field in a block, least significant first.
@group(0) @binding(3) var<storage, read> positions: array<u32>;
@group(0) @binding(4) var<storage, read> table: array<f32>;

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let element = i % p.elements;
    let start = i / p.elements * p.block_bytes;
    var field = 0u;
    for (var bit = 0u; bit < p.width; bit++) {
        let position = positions[element * p.width + bit];
        field |= ((bytes[start + position / 8u] >> (position % 8u)) & 1u) << bit;
    }
    switch p.width {
        case 16u: { result[i] = u32_decode_half(field); }
        case 32u: { result[i] = from_bits(field); }
        default: { result[i] = table[field * p.lanes + element % p.lanes]; }
    }
}
