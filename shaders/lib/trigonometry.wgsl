// Trigonometric functions and their inverses. The builtins are inaccurate, and unspecified outside [-π, π].

const PI = 3.14159265;
const HALF_PI = 1.57079633;
const QUARTER_PI = 0.785398163;

// The cosine and the sine of `quarters` * π/2 + `remainder`, for a remainder within ±π/4.
fn compute_reduced_sincos(quarters: u32, remainder: f32) -> vec2<f32> {
    let z = remainder * remainder;
    let sine = remainder * (1.0 - z * (1.0 / 6.0 - z * (1.0 / 120.0 - z * (1.0 / 5040.0 - z * (1.0 / 362880.0)))));
    let cosine = 1.0 - z * (0.5 - z * (1.0 / 24.0 - z * (1.0 / 720.0 - z * (1.0 / 40320.0))));
    let turned = select(vec2(cosine, sine), vec2(-sine, cosine), (quarters & 1u) != 0u);
    return select(turned, -turned, (quarters & 2u) != 0u);
}

// The cosine and the sine of `part / period` turns, for `part` < `period` < 2^28.
fn compute_turn_sincos(part: u32, period: u32) -> vec2<f32> {
    let quarters = (4u * part + period / 2u) / period;
    return compute_reduced_sincos(quarters, HALF_PI * f32(i32(4u * part - quarters * period)) / f32(period));
}

// The fraction of |a| / 2π in 64 bits, for |a| of at least 1/2. It uses integers, which a compiler cannot reassociate.
fn reduce_angle(a: f32) -> uint64 {
    // The bits of 1 / 2π after a word of zeros. Those before `start` only add whole turns.
    let start = (get_magnitude_bits(a) >> 23u) - 118u;
    var words = vec4(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u);
    words = select(words, vec4(words.yzw, 0x7d4d3770u), start >= 32u);
    words = select(words, vec4(words.yzw, 0x36d8a566u), start >= 64u);
    words = select(words, vec4(words.yzw, 0x4f10e410u), start >= 96u);
    words = select(words, vec4(words.yzw, 0x7f9458eau), start >= 128u);
    let bits = (words.xyz << vec3(start % 32u)) | ((words.yzw >> vec3(1u)) >> vec3(31u - start % 32u));
    let mantissa = get_mantissa_bits(a);
    return uint64_add(multiply_wide(mantissa, bits.y), uint64(multiply_wide(mantissa, bits.z).y, mantissa * bits.x));
}

// The cosine and the sine.
fn compute_sincos(a: f32) -> vec2<f32> {
    let turn = reduce_angle(a);
    let quarters = (turn.y + 0x20000000u) >> 30u;
    let remainder = f32_from_int64(int64(turn.x, turn.y - (quarters << 30u))) * (HALF_PI * 0x1p-62);
    let small = abs(a) < QUARTER_PI;
    let unit = compute_reduced_sincos(select(quarters, 0u, small), select(remainder, abs(a), small));
    return select(vec2(get_nan()), vec2(unit.x, select(unit.y, -unit.y, a < 0.0)), is_finite(a));
}

fn f32_cos(a: f32) -> f32 { return compute_sincos(a).x; }
fn f32_sin(a: f32) -> f32 { return compute_sincos(a).y; }
fn f32_tan(a: f32) -> f32 {
    let unit = compute_sincos(a);
    return unit.y / unit.x;
}

// The angle of a point in the first quadrant, other than the origin. The polynomial is a least-squares fit.
fn compute_quadrant_angle(rise: f32, run: f32) -> f32 {
    let slope = min(rise, run) / max(rise, run);
    let steep = slope > 0.414213562;
    let t = select(slope, (slope - 1.0) / (slope + 1.0), steep);
    let z = t * t;
    let series = -0.333333317 + z * (0.199995363 + z * (-0.142638341 + z * (0.107425959 - z * 0.0644860118)));
    let angle = t + t * z * series + select(0.0, QUARTER_PI, steep);
    return select(angle, HALF_PI - angle, rise > run);
}

fn f32_atan(a: f32) -> f32 { return propagate_nan(a, copy_sign(compute_quadrant_angle(abs(a), 1.0), a)); }

fn compute_cofunction(a: f32) -> f32 { return sqrt((1.0 - a) * (1.0 + a)); }
fn check_unit_domain(a: f32, value: f32) -> f32 { return select(value, get_nan(), get_magnitude_bits(a) > 0x3f800000u); }

fn f32_asin(a: f32) -> f32 { return check_unit_domain(a, copy_sign(compute_quadrant_angle(abs(a), compute_cofunction(a)), a)); }
fn f32_acos(a: f32) -> f32 {
    let angle = compute_quadrant_angle(compute_cofunction(a), abs(a));
    return check_unit_domain(a, select(angle, PI - angle, a < 0.0));
}
