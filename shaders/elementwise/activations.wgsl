// Activations. Those with attributes read them from `p.alpha` and `p.beta`.

fn Any_relu(a: Any) -> Any { return Any_max(a, Any()); }
fn Any_prelu(a: Any, slope: Any) -> Any { return select(a, Any_mul(a, slope), Any_less(a, Any())); }
fn f32_thresholded_relu(a: f32) -> f32 { return select(0.0, a, f32_less(p.alpha, a)); }

// Elu, Selu and Celu, as `a` times `positive` or `negative * expm1(a / width)`.
fn apply_exponential_unit(a: f32, positive: f32, negative: f32, width: f32) -> f32 {
    return select(positive * a, negative * f32_expm1(a / width), a < 0.0);
}
fn f32_selu(a: f32) -> f32 { return apply_exponential_unit(a, p.beta, p.alpha * p.beta, 1.0); }
fn f32_celu(a: f32) -> f32 { return apply_exponential_unit(a, 1.0, p.alpha, p.alpha); }

fn f32_hard_sigmoid(a: f32) -> f32 { return f32_clip(p.alpha * a + p.beta, 0.0, 1.0); }
fn f32_hard_swish(a: f32) -> f32 { return a * saturate(a / 6.0 + 0.5); }
fn f32_softsign(a: f32) -> f32 { return f32_div(a, 1.0 + abs(a)); }
fn f32_softplus(a: f32) -> f32 { return max(a, 0.0) + f32_log1p(f32_exp(-abs(a))); }
fn f32_mish(a: f32) -> f32 { return a * f32_tanh(f32_softplus(a)); }
fn f32_swish(a: f32) -> f32 { return a * f32_sigmoid(p.alpha * a); }

fn f32_gelu(a: f32) -> f32 {
    let tail = 0.5 * compute_erfc(a * 0.707106781);
    return a * select(1.0 - tail, tail, a < 0.0);
}
// (1 + tanh(u)) / 2 is sigmoid(2u).
fn f32_tanh_gelu(a: f32) -> f32 { return a * f32_sigmoid(1.59576912 * a * (1.0 + 0.044715 * a * a)); }

// `alpha` is the threshold and `beta` the bias. Integer results are truncated toward zero.
fn Any_shrink(a: Any) -> Any {
    let value = f32_from_Any(a);
    let below = value < -p.alpha;
    return select(Any(), Any_add_float(a, select(-p.beta, p.beta, below)), below || value > p.alpha);
}
fn f32_add_float(a: f32, b: f32) -> f32 { return a + b; }
fn Any_add_float(a: Any, b: f32) -> Any {
    let integral = select(floor(b), ceil(b), f32_from_Any(a) + b < 0.0);
    return Any_add(a, Any_from_int64(int64_from_f32(integral)));
}

// Dropout in training mode. `alpha` is the ratio.
fn f32_drop_element(a: f32, is_kept: u32) -> f32 { return a * f32(is_kept) / (1.0 - p.alpha); }
