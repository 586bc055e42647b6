// Pack and Unpack along the last axis. Each group of codes is one number, of `group_bits` bits.

struct Params {
    threads: u32,
    codes: u32,  // in a row
    words: u32,
    word_bits: u32,
    radix: u32,
    group_size: u32,
    group_bits: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<u32>;
@group(0) @binding(2) var<storage, read> input: array<u32>;

// Shifts left for a positive count, and right for a negative one.
fn shift_bits(bits: uint64, count: i32) -> uint64 {
    return select(uint64_shift_right(bits, u32(-count)), uint64_shift_left(bits, u32(count)), count >= 0);
}

@compute @workgroup_size(GROUP_SIZE)
fn pack(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let row = i / p.words * p.codes;
    let first_bit = i % p.words * p.word_bits;
    var word = 0u;
    for (var part = first_bit / p.group_bits; part * p.group_bits < first_bit + p.word_bits; part++) {
        var number = uint64();
        for (var end = min((part + 1u) * p.group_size, p.codes); end > part * p.group_size; end--) {
            number = uint64_add(uint64_mul(number, uint64(p.radix, 0u)), uint64(input[row + end - 1u], 0u));
        }
        word |= shift_bits(number, i32(part * p.group_bits - first_bit)).x;
    }
    result[i] = u32_narrow(word, 32u - p.word_bits);
}

@compute @workgroup_size(GROUP_SIZE)
fn unpack(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let row = i / p.codes * p.words;
    let code = i % p.codes;
    let first_bit = code / p.group_size * p.group_bits;
    var number = uint64();
    for (var word = first_bit / p.word_bits; word * p.word_bits < first_bit + p.group_bits; word++) {
        number |= shift_bits(uint64(input[row + word], 0u), i32(word * p.word_bits - first_bit));
    }
    number &= uint64_shift_right(~uint64(), 64u - p.group_bits);
    let radix = uint64(p.radix, 0u);
    result[i] = uint64_rem(uint64_div(number, uint64_integer_power(radix, uint64(code % p.group_size, 0u))), radix).x;
}
