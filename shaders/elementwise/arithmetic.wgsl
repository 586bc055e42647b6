// Arithmetic, comparisons and bit operations for the elementwise map. Its second operand has the type U.

fn Any_clip(a: Any, minimum: Any, maximum: Any) -> Any { return Any_min(Any_max(a, minimum), maximum); }
fn Any_choose(a: Any, b: Any, condition: u32) -> Any { return select(b, a, condition != 0u); }
fn Any_less_or_equal(a: Any, b: Any) -> bool { return Any_less(a, b) || Any_equal(a, b); }
fn Any_sign(a: Any) -> Any {
    return select(Any_from_i32(i32(Any_less(Any(), a)) - i32(Any_less(a, Any()))), a, Any_is_nan(a));
}

fn f32_floor(a: f32) -> f32 { return floor(a); }
fn f32_ceil(a: f32) -> f32 { return ceil(a); }
fn f32_round(a: f32) -> f32 { return round(a); }
fn f32_reciprocal(a: f32) -> f32 { return f32_div(1.0, a); }
// `alpha` and `beta` enable the detection of negative and positive infinity.
fn f32_is_infinite(a: f32) -> bool {
    return get_magnitude_bits(a) == INFINITY_BITS && select(p.beta, p.alpha, bitcast<i32>(a) < 0) != 0.0;
}

// The remainder with the sign of `b`.
fn Any_floor_mod(a: Any, b: Any) -> Any {
    let remainder = Any_rem(a, b);
    let signs_differ = !Any_equal(remainder, Any()) && Any_less(remainder, Any()) != Any_less(b, Any());
    return Any_copy_zero_sign(select(remainder, Any_add(remainder, b), signs_differ), b);
}
fn Any_copy_zero_sign(a: Any, b: Any) -> Any { return a; }
fn f32_copy_zero_sign(a: f32, b: f32) -> f32 { return copy_sign(a, b); }

fn f32_power(a: f32, b: U) -> f32 { return compute_signed_power(a, f32_from_U(b), U_is_odd(b)); }
// An integer result is truncated toward zero.
fn Any_power(a: Any, b: U) -> Any {
    let exponent = f32_from_U(b);
    if exponent >= 0.0 && exponent == floor(exponent) { return Any_integer_power(a, uint64_from_U(b)); }
    let value = compute_signed_power(f32_from_Any(a), exponent, U_is_odd(b));
    // An exact root must not be truncated to the integer below it.
    return Any_from_f32(select(value, round(value), abs(value - round(value)) < 0x1p-20 * value));
}

fn Any_bit_and(a: Any, b: Any) -> Any { return a & b; }
fn Any_bit_or(a: Any, b: Any) -> Any { return a | b; }
fn Any_bit_xor(a: Any, b: Any) -> Any { return a ^ b; }
fn Any_bit_not(a: Any) -> Any { return ~a; }

// Every type is shifted as 64 bits. A count outside 0 to 63 shifts out all bits, whereas WGSL would wrap it.
fn Any_bit_shift_left(a: Any, b: Any) -> Any {
    let count = uint64_from_Any(b);
    let shifted = Any_from_uint64(uint64_shift_left(uint64_from_Any(a), count.x));
    return select(Any(), shifted, uint64_less(count, uint64(64u, 0u)));
}
fn Any_bit_shift_right(a: Any, b: Any) -> Any {
    let count = uint64_from_Any(b);
    let fill = select(uint64(), ~uint64(), Any_less(a, Any()));
    let shifted = uint64_shift_right(uint64_from_Any(a) ^ fill, count.x) ^ fill;
    return Any_from_uint64(select(fill, shifted, uint64_less(count, uint64(64u, 0u))));
}

// Conversions between a float16 value and its bit pattern. The pack builtins may flush subnormals.
fn f32_encode_half(a: f32) -> u32 {
    let bits = get_magnitude_bits(a);
    let subnormal = bitcast<u32>(from_bits(bits) + 0.5) & 0x3ffu;  // the last bit of 0.5 is worth 2^-24
    let finite = select((bits - 0x38000000u) >> 13u, subnormal, bits < 0x38800000u);
    return select((bits >> 13u) & 0x7fffu, finite, is_finite(a)) | ((bitcast<u32>(a) & SIGN_BIT) >> 16u);
}
fn u32_decode_half(a: u32) -> f32 {
    let bits = a & 0x7fffu;
    let normal = (bits << 13u) + select(0x38000000u, 0x70000000u, bits >= 0x7c00u);
    return from_bits(select(normal, bitcast<u32>(f32(bits) * 0x1p-24f), bits < 0x400u) | ((a << 16u) & SIGN_BIT));
}

// The same for bfloat16.
fn f32_encode_bfloat16(a: f32) -> u32 { return bitcast<u32>(a) >> 16u; }
fn u32_decode_bfloat16(a: u32) -> f32 { return from_bits(a << 16u); }
