// The operations of reductions and scans. `p.fold` indexes `FOLDS` of reduce.py.

fn Any_fold(a: Any, b: Any) -> Any {
    switch p.fold {
        case 0u: { return Any_add(a, b); }
        case 1u: { return Any_mul(a, b); }
        case 2u: { return Any_max(a, b); }
        default: { return Any_min(a, b); }
    }
}

// Integers are divided in a separate dispatch, which keeps long division out of these kernels.
fn Any_apply_divisor(total: Any) -> Any { return total; }
fn f32_apply_divisor(total: f32) -> f32 { return select(total / p.divisor, total, p.divisor == 1.0); }

// exp(lesser - greater), for equal infinities too.
fn compute_decay(a: f32, b: f32) -> f32 { return select(exp(-abs(a - b)), 1.0, f32_equal(a, b)); }

// log(exp(a) + exp(b)).
fn f32_log_fold(a: f32, b: f32) -> f32 { return f32_max(a, b) + f32_log1p(compute_decay(a, b)); }
