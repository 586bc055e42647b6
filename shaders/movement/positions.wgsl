// Functions of indices and positions.

// A negative index counts from the end. An index that is out of range is clamped.
fn normalize_index(index: i32, dimension: i32) -> i32 {
    return clamp(select(index, index + dimension, index < 0), 0, dimension - 1);
}

// For the elementwise map: the step that ReverseSequence reads from.
fn i32_reverse_index(step: i32, count: int64) -> i32 {
    return select(step, i32(count.x) - 1 - step, step < i32(count.x));
}

// For the elementwise map: 1 if `index` equals a class's non-negative or negative number.
fn int64_matches_class(index: int64, first: int64, second: int64) -> i32 {
    return i32(all(index == first) || all(index == second));
}

// For the elementwise map: keeps a triangle of a matrix, given its row and column indices.
fn Any_mask_triangle(a: Any, low: i32, high: i32) -> Any { return select(Any(), a, low <= high); }
