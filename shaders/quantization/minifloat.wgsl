// Rounds float32 values to a float format of at most 8 bits. The results are still stored as float32.

struct Params {
    threads: u32,
    mantissa_bits: u32,
    min_exponent: u32,  // of a normal number, biased as in float32
    max_magnitude: f32,
    overflow: f32,  // the result for a finite value above `max_magnitude`
    infinity: f32,  // the result for an infinite value
    has_negative_zero: u32,
    increment: u32,  // for `power_of_two`: added to the bits before the mantissa is cleared
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<u32>;
@group(0) @binding(2) var<storage, read> x: array<f32>;

// The bits of the result's magnitude, given those of the rounded one.
fn limit_magnitude(a: f32, rounded: u32) -> u32 {
    let finite = select(rounded, bitcast<u32>(p.overflow), rounded > bitcast<u32>(p.max_magnitude));
    return select(select(bitcast<u32>(p.infinity), get_magnitude_bits(a), f32_is_nan(a)), finite, is_finite(a));
}

@compute @workgroup_size(GROUP_SIZE)
fn nearest_even(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let a = x[i];
    let unit_exponent = clamp(get_exponent_bits(a), p.min_exponent, 200u) - p.mantissa_bits;
    let rounded = round(abs(a) * from_bits((254u - unit_exponent) << 23u)) * from_bits(unit_exponent << 23u);
    let magnitude = limit_magnitude(a, bitcast<u32>(rounded));
    result[i] = magnitude | select(0u, bitcast<u32>(a) & SIGN_BIT, magnitude != 0u || p.has_negative_zero != 0u);
}

// FLOAT8E8M0 has no sign, mantissa or zero. Its minimum, 2^-127, is a subnormal in float32.
@compute @workgroup_size(GROUP_SIZE)
fn power_of_two(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let bits = get_magnitude_bits(x[i]);
    let minimum = SMALLEST_NORMAL_BITS / 2u;
    let subnormal = max((bits + p.increment / 2u) & ~(minimum - 1u), minimum);
    let rounded = select((bits + p.increment) & ~(SMALLEST_NORMAL_BITS - 1u), subnormal, bits < SMALLEST_NORMAL_BITS);
    result[i] = limit_magnitude(x[i], rounded);
}
