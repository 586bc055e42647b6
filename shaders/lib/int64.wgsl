// 64-bit integers, which browsers lack: x is the low word and y the high one.

alias int64 = vec2<u32>;
alias uint64 = vec2<u32>;

fn uint64_add(a: uint64, b: uint64) -> uint64 {
    let low = a.x + b.x;
    return uint64(low, a.y + b.y + u32(low < a.x));
}
fn uint64_sub(a: uint64, b: uint64) -> uint64 { return uint64(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }
fn uint64_less(a: uint64, b: uint64) -> bool { return select((a.y < b.y), (a.x < b.x), a.y == b.y); }

// The full product of two words.
fn multiply_wide(a: u32, b: u32) -> uint64 {
    let a_half = vec2(a & 0xffffu, a >> 16u);
    let b_half = vec2(b & 0xffffu, b >> 16u);
    let lower = a_half.y * b_half.x + ((a_half.x * b_half.x) >> 16u);
    let upper = a_half.x * b_half.y + (lower & 0xffffu);
    return uint64(a * b, a_half.y * b_half.y + (lower >> 16u) + (upper >> 16u));
}
fn uint64_mul(a: uint64, b: uint64) -> uint64 {
    return multiply_wide(a.x, b.x) + uint64(0u, a.x * b.y + a.y * b.x);
}

// `count` is below 64.
fn uint64_shift_left(a: uint64, count: u32) -> uint64 {
    let carried = (a.x >> 1u) >> (31u - count % 32u);
    let shifted = a << vec2(count % 32u);
    return select(uint64(shifted.x, shifted.y | carried), uint64(0u, shifted.x), count >= 32u);
}
fn uint64_shift_right(a: uint64, count: u32) -> uint64 {
    let carried = (a.y << 1u) << (31u - count % 32u);
    let shifted = a >> vec2(count % 32u);
    return select(uint64(shifted.x | carried, shifted.y), uint64(shifted.y, 0u), count >= 32u);
}
fn uint64_leading_zeros(a: uint64) -> u32 {
    return select(countLeadingZeros(a.y), 32u + countLeadingZeros(a.x), a.y == 0u);
}

fn uint64_div(a: uint64, b: uint64) -> uint64 {
    if (a.y | b.y) == 0u { return uint64(a.x / b.x, 0u); }
    var quotient = uint64();
    var remainder = a;
    for (var bit = i32(uint64_leading_zeros(b)) - i32(uint64_leading_zeros(a)); bit >= 0; bit--) {
        let part = uint64_shift_left(b, u32(bit));
        let fits = !uint64_less(remainder, part);
        remainder = select(remainder, uint64_sub(remainder, part), fits);
        quotient = uint64_shift_left(quotient, 1u) | uint64(u32(fits), 0u);
    }
    return quotient;
}

fn int64_is_negative(a: int64) -> bool { return a.y >= SIGN_BIT; }
fn int64_add(a: int64, b: int64) -> int64 { return uint64_add(a, b); }
fn int64_sub(a: int64, b: int64) -> int64 { return uint64_sub(a, b); }
fn int64_mul(a: int64, b: int64) -> int64 { return uint64_mul(a, b); }
fn int64_less(a: int64, b: int64) -> bool { return uint64_less(a ^ int64_lowest(0u), b ^ int64_lowest(0u)); }
fn int64_div(a: int64, b: int64) -> int64 {
    let quotient = uint64_div(int64_abs(a), int64_abs(b));
    return select(quotient, int64_neg(quotient), int64_is_negative(a ^ b));
}

fn int64_narrow(a: int64, narrow: u32) -> int64 { return a; }
fn uint64_narrow(a: uint64, narrow: u32) -> uint64 { return a; }
fn int64_lowest(narrow: u32) -> int64 { return int64(0u, SIGN_BIT); }
fn int64_highest(narrow: u32) -> int64 { return ~int64_lowest(narrow); }
fn uint64_highest(narrow: u32) -> uint64 { return ~uint64(); }

fn int64_from_i32(a: i32) -> int64 { return int64(u32(a), u32(a >> 31u)); }
fn uint64_from_i32(a: i32) -> uint64 { return int64_from_i32(a); }
fn int64_from_u32(a: u32) -> int64 { return int64(a, 0u); }
fn uint64_from_u32(a: u32) -> uint64 { return uint64(a, 0u); }
fn int64_from_int64(a: int64) -> int64 { return a; }
fn int64_from_uint64(a: uint64) -> int64 { return a; }
fn uint64_from_int64(a: int64) -> uint64 { return a; }
fn uint64_from_uint64(a: uint64) -> uint64 { return a; }
fn Any_from_int64(a: int64) -> Any { return Any(a.x); }
fn Any_from_uint64(a: uint64) -> Any { return Any(a.x); }

fn uint64_from_f32(a: f32) -> uint64 {
    let high = trunc(a * 0x1p-32f);
    return uint64(u32(a - high * 0x1p32f), u32(high));
}
fn int64_from_f32(a: f32) -> int64 {
    let magnitude = uint64_from_f32(abs(a));
    return select(magnitude, int64_neg(magnitude), a < 0.0);
}
// Converts the top 32 bits with a sticky last bit, so that the result is rounded only once.
fn f32_from_uint64(a: uint64) -> f32 {
    let zeros = countLeadingZeros(a.y);
    let top = uint64_shift_left(a, zeros);
    return ldexp(f32(top.y | u32(top.x != 0u)), 32 - i32(zeros));
}
fn f32_from_int64(a: int64) -> f32 {
    return f32_from_uint64(int64_abs(a)) * select(1.0, -1.0, int64_is_negative(a));
}
