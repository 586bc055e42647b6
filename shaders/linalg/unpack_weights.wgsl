// Dequantizes MatMulNBits's weights into [columns, depth]. Each column has blocks with a scale and a zero point.

struct Params {
    threads: u32,
    depth: u32,
    bits: u32,
    blocks: u32,
    block_size: u32,
    zero_point_format: u32,
    has_block_indices: u32,  // whether `block_indices` applies
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;
@group(0) @binding(2) var<storage, read> bytes: array<u32>;
@group(0) @binding(3) var<storage, read> scales: array<f32>;
@group(0) @binding(4) var<storage, read> zeros: array<u32>;
@group(0) @binding(5) var<storage, read> block_indices: array<u32>;

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let column = i / p.depth;
    let k = i % p.depth;
    var block = k / p.block_size;
    if p.has_block_indices != 0u { block = block_indices[k]; }
    var zero = f32(1u << (p.bits - 1u));
    if p.zero_point_format != 0u { zero = decode_zero_point(zeros[locate_zero_point(column, block)], block); }
    let level = extract_code(bytes[(column * p.blocks * p.block_size + k) * p.bits / 8u], k);
    result[i] = (level - zero) * scales[column * p.blocks + block];
}
