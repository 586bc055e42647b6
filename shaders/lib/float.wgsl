// Floats. WGSL may assume that NaN and infinity never occur, so they are created and tested through their bits.

const SIGN_BIT = 0x80000000u;
const INFINITY_BITS = 0x7f800000u;

// A function, because a constant expression may not be NaN or infinite.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn get_magnitude_bits(a: f32) -> u32 { return bitcast<u32>(a) & ~SIGN_BIT; }
fn get_infinity() -> f32 { return from_bits(INFINITY_BITS); }
fn get_nan() -> f32 { return from_bits(0x7fc00000u); }
fn is_finite(a: f32) -> bool { return get_magnitude_bits(a) < INFINITY_BITS; }
fn copy_sign(magnitude: f32, a: f32) -> f32 {
    return from_bits(get_magnitude_bits(magnitude) | (bitcast<u32>(a) & SIGN_BIT));
}

fn f32_is_nan(a: f32) -> bool { return get_magnitude_bits(a) > INFINITY_BITS; }
fn f32_less(a: f32, b: f32) -> bool { return a < b && !f32_is_nan(a) && !f32_is_nan(b); }
fn f32_equal(a: f32, b: f32) -> bool { return a == b && !f32_is_nan(a) && !f32_is_nan(b); }
fn f32_neg(a: f32) -> f32 { return from_bits(bitcast<u32>(a) ^ SIGN_BIT); }
fn f32_abs(a: f32) -> f32 { return from_bits(get_magnitude_bits(a)); }
fn f32_lowest(narrow: u32) -> f32 { return from_bits(SIGN_BIT | INFINITY_BITS); }
fn f32_highest(narrow: u32) -> f32 { return get_infinity(); }

const NARROW_BFLOAT16 = 8u;

// Rounds to nearest even: to float16 if `narrow` is 16, to bfloat16 if it is 8, and not at all if it is 0.
// `quantizeToF16` specifies neither ties nor overflow.
fn f32_narrow(a: f32, narrow: u32) -> f32 {
    let bits = get_magnitude_bits(a);
    let shift = select(13u, 16u, narrow == NARROW_BFLOAT16);
    let normal = ((bits + (1u << (shift - 1u)) - 1u + ((bits >> shift) & 1u)) >> shift) << shift;
    let subnormal = bitcast<u32>(round(from_bits(bits) * 0x1p24f) * 0x1p-24f);
    let half = select(select(normal, INFINITY_BITS, normal > 0x477fe000u), subnormal, bits < 0x38800000u);
    let rounded = select(half, normal, narrow == NARROW_BFLOAT16);
    return select(copy_sign(from_bits(rounded), a), a, narrow == 0u || bits > INFINITY_BITS);
}

// A float is its mantissa times 2^(exponent - 150).
fn get_exponent_bits(a: f32) -> u32 { return max(get_magnitude_bits(a) >> 23u, 1u); }
fn get_mantissa_bits(a: f32) -> u32 { return get_magnitude_bits(a) - ((get_exponent_bits(a) - 1u) << 23u); }

// Hardware multiplies by a reciprocal, which flushes to zero for the largest divisors.
fn f32_div(a: f32, b: f32) -> f32 {
    let scale = select(1.0, 0.25, abs(b) > 0x1p126f);
    return (a * scale) / (b * scale);
}

// Exact, by long division of the mantissas. The builtin rounds the quotient first.
fn f32_rem(a: f32, b: f32) -> f32 {
    if !is_finite(a) || f32_is_nan(b) || get_magnitude_bits(b) == 0u { return get_nan(); }
    if get_magnitude_bits(a) < get_magnitude_bits(b) { return a; }
    var remainder = get_mantissa_bits(a) % get_mantissa_bits(b);
    for (var shift_count = i32(get_exponent_bits(a) - get_exponent_bits(b)); shift_count > 0; shift_count -= 8) {
        remainder = (remainder << u32(min(shift_count, 8))) % get_mantissa_bits(b);
    }
    return copy_sign(ldexp(f32(remainder) * 0x1p-23f, i32(get_exponent_bits(b)) - 127), a);
}
