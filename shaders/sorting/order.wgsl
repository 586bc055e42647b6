// Sort keys, so that two pipelines compare all element types. `p.order` comes from `get_sort_order` in sort.py:
// x is 0 for unsigned integers, 1 for signed integers and 2 for floats; y is all ones for descending order.

fn u32_get_order_key(bits: u32) -> uint64 {
    var key = bits ^ select(SIGN_BIT, 0u, p.order.x == 0u);
    if p.order.x == 2u {
        // The two zeros are equal, and NaN is the greatest.
        let magnitude = min(bits & ~SIGN_BIT, INFINITY_BITS + 1u);
        key = select(SIGN_BIT + magnitude, SIGN_BIT - magnitude, bits >= SIGN_BIT && magnitude <= INFINITY_BITS);
    }
    return uint64(key ^ p.order.y, 0u);
}

fn uint64_get_order_key(bits: uint64) -> uint64 {
    return bits ^ uint64(0u, p.order.x * SIGN_BIT) ^ uint64(p.order.y);
}
