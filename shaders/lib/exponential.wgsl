// Exponential, logarithmic, hyperbolic and power functions, with a small relative error over the whole range.

const LN_2 = 0.693147181;
const SQRT_HALF_BITS = 0x3f3504f3u;
const SMALLEST_NORMAL_BITS = 0x00800000u;

// Returns `argument` if it is NaN, and `value` otherwise.
fn propagate_nan(argument: f32, value: f32) -> f32 { return select(value, argument, f32_is_nan(argument)); }

fn f32_sqrt(a: f32) -> f32 {
    return select(select(a, sqrt(a), is_finite(a)), get_nan(), a < 0.0);
}

fn f32_exp(a: f32) -> f32 { return propagate_nan(a, select(exp(max(a, -200.0)), get_infinity(), a > 88.72284)); }

fn f32_expm1(a: f32) -> f32 {
    let tail = 1.0 / 120.0 + a * (1.0 / 720.0 + a * (1.0 / 5040.0 + a * (1.0 / 40320.0)));
    let series = a * (1.0 + a * (0.5 + a * (1.0 / 6.0 + a * (1.0 / 24.0 + a * tail))));
    return select(f32_exp(a) - 1.0, series, abs(a) < 0.5);
}

// log(1 + a) for a from -0.3 to 0.42, by the series of 2 atanh(s).
fn evaluate_log1p_series(a: f32) -> f32 {
    let s = a / (2.0 + a);
    let z = s * s;
    return a - s * (a - z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0)))));
}

// The builtin has an absolute error bound near 1, where the result is close to 0.
fn f32_log(a: f32) -> f32 {
    let exponent = (bitcast<i32>(a) - i32(SQRT_HALF_BITS)) >> 23u;
    let mantissa = bitcast<f32>(bitcast<i32>(a) - (exponent << 23u));
    let value = select(a, f32(exponent) * LN_2 + evaluate_log1p_series(mantissa - 1.0), is_finite(a));
    let is_zero = get_magnitude_bits(a) < SMALLEST_NORMAL_BITS;
    return select(select(value, get_nan(), a < 0.0), f32_lowest(0u), is_zero);
}

fn f32_log1p(a: f32) -> f32 { return select(f32_log(1.0 + a), evaluate_log1p_series(a), a > -0.29 && a < 0.41); }

fn f32_sigmoid(a: f32) -> f32 {
    let small = f32_exp(-abs(a));
    return select(small, 1.0, a >= 0.0) / (1.0 + small);
}

fn f32_tanh(a: f32) -> f32 {
    let minus_one = f32_expm1(-2.0 * abs(a));
    return copy_sign(select(minus_one / (minus_one + 2.0), 1.0, abs(a) > 9.1), a);
}

fn f32_cosh(a: f32) -> f32 {
    let near_overflow = abs(a) > 80.0;
    let half = f32_exp(abs(a) - select(0.0, LN_2, near_overflow)) * select(0.5, 1.0, near_overflow);
    return half + 0.25 / half;
}

fn f32_sinh(a: f32) -> f32 {
    let minus_one = f32_expm1(abs(a));
    return copy_sign(select(0.5 * (minus_one + minus_one / (minus_one + 1.0)), f32_cosh(a), abs(a) > 10.0), a);
}

// Above this magnitude, a * a + 1 rounds to a * a.
const SQUARE_DOMINATES = 4096.0;

fn f32_asinh(a: f32) -> f32 {
    let large = abs(a) > SQUARE_DOMINATES;
    let excess = select(a * a / (1.0 + sqrt(1.0 + a * a)), -1.0, large);
    return copy_sign(f32_log1p(abs(a) + excess) + select(0.0, LN_2, large), a);
}

fn f32_acosh(a: f32) -> f32 {
    let large = a > SQUARE_DOMINATES;
    let excess = a - 1.0;
    let value = f32_log1p(excess + select(sqrt(excess * (a + 1.0)), 0.0, large)) + select(0.0, LN_2, large);
    return select(value, get_nan(), a < 1.0);
}

fn f32_atanh(a: f32) -> f32 {
    let value = select(0.5 * f32_log1p(2.0 * abs(a) / (1.0 - abs(a))), get_infinity(), abs(a) == 1.0);
    return propagate_nan(a, select(copy_sign(value, a), get_nan(), abs(a) > 1.0));
}

// 1 - erf(|a|), which stays accurate as it nears zero. The polynomial is a least-squares fit.
fn compute_erfc(a: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.4 * abs(a));
    let high = 0.0846027009 + t * (0.0806835723 + t * (0.0905594424 + t * (-0.14358913 + t * 0.0419418034)));
    return f32_exp(-a * a) * t * (0.225637768 + t * (0.226379133 + t * (0.202369641 + t * (0.191415136 + t * high))));
}

fn f32_erf(a: f32) -> f32 {
    let z = a * a;
    let high = -0.0268344619 + z * (0.00511401861 - z * 0.000674720795);
    let near_zero = a * (1.12837917 + z * (-0.376126185 + z * (0.112833733 + z * high)));
    return select(copy_sign(1.0 - compute_erfc(a), a), near_zero, abs(a) < 0.75);
}

// `b` may be a rounded integer, so `odd` gives its parity. Small integer powers use repeated multiplication.
fn compute_signed_power(a: f32, b: f32, odd: bool) -> f32 {
    let integral = f32_equal(b, floor(b));
    if integral && b >= 0.0 && b <= 8.0 { return f32_integer_power(a, uint64(u32(b), 0u)); }
    let magnitude = select(f32_exp(b * f32_log(abs(a))), 1.0, f32_equal(abs(a), 1.0));
    let value = select(magnitude, copy_sign(magnitude, a), odd);
    return select(value, get_nan(), a < 0.0 && is_finite(a) && !integral);
}

fn f32_pow(a: f32, b: f32) -> f32 { return compute_signed_power(a, b, f32_is_odd(b)); }

fn Any_integer_power(a: Any, count: uint64) -> Any {
    var product = Any_one();
    var square = a;
    for (var bits = count; any(bits != uint64()); bits = uint64_shift_right(bits, 1u)) {
        product = select(product, Any_mul(product, square), uint64_is_odd(bits));
        square = Any_mul(square, square);
    }
    return product;
}

fn Any_is_odd(a: Any) -> bool { return (u32_from_Any(a) & 1u) == 1u; }
fn f32_is_odd(a: f32) -> bool { return fract(0.5 * a) == 0.5 && is_finite(a); }
