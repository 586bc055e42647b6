// Operations of every storage type. A kernel calls `T_add`; these templates apply unless the type has its own function.

fn Any_one() -> Any { return Any_from_i32(1); }
fn Any_add(a: Any, b: Any) -> Any { return a + b; }
fn Any_sub(a: Any, b: Any) -> Any { return a - b; }
fn Any_mul(a: Any, b: Any) -> Any { return a * b; }
// Integers round toward zero, and a remainder has the sign of `a`.
fn Any_div(a: Any, b: Any) -> Any { return a / b; }
fn Any_rem(a: Any, b: Any) -> Any { return Any_sub(a, Any_mul(Any_div(a, b), b)); }
fn Any_neg(a: Any) -> Any { return Any_sub(Any(), a); }
fn Any_abs(a: Any) -> Any { return select(a, Any_neg(a), Any_less(a, Any())); }
fn Any_less(a: Any, b: Any) -> bool { return a < b; }
fn Any_equal(a: Any, b: Any) -> bool { return all(a == b); }
fn Any_is_nan(a: Any) -> bool { return false; }
fn Any_max(a: Any, b: Any) -> Any { return select(a, b, Any_less(a, b) || Any_is_nan(b)); }
fn Any_min(a: Any, b: Any) -> Any { return select(a, b, Any_less(b, a) || Any_is_nan(b)); }

// Conversions between 32-bit types; lib/int64.wgsl has the rest.
fn Any_from_f32(a: f32) -> Any { return Any(a); }
fn Any_from_i32(a: i32) -> Any { return Any(a); }
fn Any_from_u32(a: u32) -> Any { return Any(a); }
// For the elementwise map, whose result type is R.
fn Any_convert(a: Any) -> R { return R_from_Any(a); }
fn Any_nonzero(a: Any) -> u32 { return u32(!Any_equal(a, Any())); }

// Wraps a value to an element type that is `narrow` bits narrower than the storage type.
fn Any_narrow(a: Any, narrow: u32) -> Any { return (a << narrow) >> narrow; }
// The range of that element type.
fn Any_lowest(narrow: u32) -> Any { return Any(); }
fn i32_lowest(narrow: u32) -> i32 { return ~i32_highest(narrow); }
fn i32_highest(narrow: u32) -> i32 { return 0x7fffffffi >> narrow; }
fn u32_highest(narrow: u32) -> u32 { return 0xffffffffu >> narrow; }
