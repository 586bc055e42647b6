// Elementwise steps of reductions and normalizations.

// Exact for a perfect square, since an integer result is truncated toward zero.
fn f32_exact_sqrt(a: f32) -> f32 {
    let root = f32_sqrt(a);
    return select(root, round(root), round(root) * round(root) == a);
}

// A p-norm with p = `p.alpha`, scaled by the largest magnitude so that no power overflows.
fn f32_scale_norm_term(a: f32, largest: f32) -> f32 { return select(pow(abs(a) / largest, p.alpha), 0.0, a == 0.0); }
fn f32_finish_norm(total: f32, largest: f32) -> f32 {
    return select(pow(total, 1.0 / p.alpha) * largest, 0.0, largest == 0.0);
}

// `total` is a sum of magnitudes or, if `p.alpha` is 2, of squares.
fn f32_divide_by_norm(a: f32, total: f32) -> f32 {
    return select(a / select(total, sqrt(total), p.alpha == 2.0), 0.0, f32_equal(total, 0.0));
}

fn f32_standardize(a: f32, mean: f32, variance: f32) -> f32 {
    return (a - mean) / (sqrt(variance + p.alpha) + p.beta);
}
fn f32_scale_and_shift(a: f32, scale: f32, bias: f32) -> f32 { return a * scale + bias; }
fn f32_update_average(old: f32, current: f32) -> f32 { return old * p.alpha + current * (1.0 - p.alpha); }
fn f32_add_skip_and_bias(a: f32, skip: f32, bias: f32) -> f32 { return a + skip + bias; }
