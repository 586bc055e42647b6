// Widens element `index` of a packed buffer to the bits of its storage type. `word` is the word that holds it.

fn unpack_uint8(word: u32, index: u32) -> u32 { return (word >> (index % 4u * 8u)) & 0xffu; }
fn unpack_uint16(word: u32, index: u32) -> u32 { return (word >> (index % 2u * 16u)) & 0xffffu; }
fn unpack_int8(word: u32, index: u32) -> u32 { return u32(i32_narrow(i32(unpack_uint8(word, index)), 24u)); }
fn unpack_int16(word: u32, index: u32) -> u32 { return u32(i32_narrow(i32(unpack_uint16(word, index)), 16u)); }
fn unpack_bfloat16(word: u32, index: u32) -> u32 { return unpack_uint16(word, index) << 16u; }

// The builtin is faster than `u32_decode_half`. WGSL lets it flush subnormals, which hardware conversions keep.
fn unpack_float16(word: u32, index: u32) -> u32 { return bitcast<u32>(unpack2x16float(unpack_uint16(word, index)).x); }

// The inverse: narrows the bits of a storage type, and shifts them to the position of element `index` in its word.
// The value must already be rounded to the element type.

fn pack_uint8(bits: u32, index: u32) -> u32 { return (bits & 0xffu) << (index % 4u * 8u); }
fn pack_uint16(bits: u32, index: u32) -> u32 { return (bits & 0xffffu) << (index % 2u * 16u); }
fn pack_int8(bits: u32, index: u32) -> u32 { return pack_uint8(bits, index); }
fn pack_int16(bits: u32, index: u32) -> u32 { return pack_uint16(bits, index); }
fn pack_bfloat16(bits: u32, index: u32) -> u32 { return pack_uint16(keep_nan(bits, 16u) >> 16u, index); }
fn pack_float16(bits: u32, index: u32) -> u32 { return pack_uint16(f32_encode_half(from_bits(keep_nan(bits, 13u))), index); }

// Sets the quiet bit of a NaN that would become infinity without its lowest `dropped_count` bits.
fn keep_nan(bits: u32, dropped_count: u32) -> u32 {
    return select(bits, bits | 0x400000u, (bits & ~SIGN_BIT) - INFINITY_BITS - 1u < (1u << dropped_count) - 1u);
}
