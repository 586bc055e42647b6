// For the elementwise map: rescales an integer sum, and saturates it to the range from p.alpha to p.beta.

fn i32_requantize_sum(sum: i32, scale: f32, zero_point: i32) -> i32 {
    return i32(clamp(round(f32(sum) * scale) + f32(zero_point), p.alpha, p.beta));
}
