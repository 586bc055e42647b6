// Gathers from a block-quantized table, and dequantizes only the gathered elements.

struct Params {
    threads: u32,
    narrow: u32,
    index_words: u32,
    index_count: u32,
    // Dimensions and strides count unpacked elements.
    gather_dimension: u32,
    gather_stride: u32,
    quantize_dimension: u32,
    quantize_stride: u32,
    block_size: u32,
    scale_columns: u32,  // the last dimension of the scales
    packed: u32,  // how many elements share a byte
    has_zero_points: u32,
    default_zero_point: i32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;
@group(0) @binding(2) var<storage, read> data: array<i32>;
@group(0) @binding(3) var<storage, read> indices: array<i32>;
@group(0) @binding(4) var<storage, read> scales: array<f32>;
@group(0) @binding(5) var<storage, read> zero_points: array<i32>;

// The low bits come first.
fn unpack_code(byte: i32, element: u32) -> i32 {
    let bits = 8u / p.packed;
    return select(i32(extractBits(u32(byte), element % p.packed * bits, bits)), byte, p.packed == 1u);
}

// Each row of zero points starts a new byte.
fn load_zero_point(block: u32) -> i32 {
    if p.has_zero_points == 0u { return p.default_zero_point; }
    let row_bytes = (p.scale_columns + p.packed - 1u) / p.packed;
    let column = block % p.scale_columns;
    return unpack_code(zero_points[block / p.scale_columns * row_bytes + column / p.packed], column);
}

fn dequantize_element(address: u32) -> f32 {
    let blocks = (p.quantize_dimension + p.block_size - 1u) / p.block_size;
    let line = address / p.quantize_stride;
    let block_line = line / p.quantize_dimension * blocks + line % p.quantize_dimension / p.block_size;
    let block = block_line * p.quantize_stride + address % p.quantize_stride;
    return f32(unpack_code(data[address / p.packed], address) - load_zero_point(block)) * scales[block];
}

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let line = i / p.gather_stride;
    let word = line % p.index_count * p.index_words;
    let index = indices[word];
    let position = u32(select(index, index + i32(p.gather_dimension), index < 0));
    let fits_a_word = p.index_words == 1u || indices[word + p.index_words - 1u] == (index >> 31u);
    var value = 0.0;  // for an index that is out of range
    if fits_a_word && position < p.gather_dimension {
        value = dequantize_element((line / p.index_count * p.gather_dimension + position) * p.gather_stride + i % p.gather_stride);
    }
    result[i] = f32_narrow(value, p.narrow);
}
