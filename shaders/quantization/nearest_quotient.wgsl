// a / b, correctly rounded. The builtin may be a few ULP off, which changes the code at a tie.
fn divide_rounded(a: f32, b: f32) -> f32 {
    let estimate = f32_div(a, b);
    let normal = min(get_magnitude_bits(a), get_magnitude_bits(b)) >= SMALLEST_NORMAL_BITS;
    if !(normal && is_finite(estimate) && abs(estimate) > 0x1p-120f) { return estimate; }
    let divisor = get_mantissa_bits(b);
    let doubled = u32(get_mantissa_bits(a) < divisor);
    let dividend = get_mantissa_bits(a) << doubled;
    // 25 bits of the quotient: an underestimate, corrected by its remainder.
    let guess = u32(f32(dividend) / f32(divisor) * 0x1p24f) - 16u;
    let quotient = guess + ((dividend << 24u) - guess * divisor) / divisor;
    let exponent = get_exponent_bits(a) + 126u - get_exponent_bits(b) - doubled;
    return copy_sign(from_bits((exponent << 23u) + (quotient + 1u) / 2u), estimate);
}
