fn multiply_complex(a: vec2<f32>, b: vec2<f32>) -> vec2<f32> { return a.x * b + a.y * vec2(-b.y, b.x); }

// For the elementwise map, which carries a complex number as 64 bits.
fn uint64_multiply_complex(a: uint64, b: uint64) -> uint64 {
    return bitcast<vec2<u32>>(multiply_complex(bitcast<vec2<f32>>(a), bitcast<vec2<f32>>(b)));
}

// For the elementwise map: doubles a bin of a one-sided spectrum, unless it is its own conjugate.
fn f32_double_paired_bin(a: f32, bin: i32, length: i32) -> f32 { return select(2.0 * a, a, 2 * bin % length == 0); }
