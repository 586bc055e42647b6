// The zero points of MatMulNBits. `p.zero_point_format` is 0 for the middle of the range, 1 for codes that are packed
// like the weights, and 2 for floats.

fn extract_code(byte: u32, index: u32) -> f32 { return f32(extractBits(byte, index * p.bits % 8u, p.bits)); }

fn locate_zero_point(column: u32, block: u32) -> u32 {
    let byte = column * ((p.blocks * p.bits + 7u) / 8u) + block * p.bits / 8u;
    return select(column * p.blocks + block, byte, p.zero_point_format == 1u);
}

fn decode_zero_point(word: u32, block: u32) -> f32 {
    return select(bitcast<f32>(word), extract_code(word, block), p.zero_point_format == 1u);
}
