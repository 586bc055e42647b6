// For the elementwise map: the mean of `count` scattered terms. Integers round toward negative infinity.

fn f32_divide_by_count(total: f32, count: u32) -> f32 { return select(total / f32(count), total, count == 1u); }
fn uint64_divide_by_count(total: uint64, count: u32) -> uint64 { return uint64_div(total, uint64(count, 0u)); }
fn int64_divide_by_count(total: int64, count: u32) -> int64 {
    let flip = select(int64(), ~int64(), int64_is_negative(total));
    return uint64_divide_by_count(total ^ flip, count) ^ flip;
}
