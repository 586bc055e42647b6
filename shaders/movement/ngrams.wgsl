// Counts the n-grams of one length. A thread takes one start and one spacing, and looks that n-gram up in the pool.

struct Params {
    threads: u32,
    row_length: u32,
    gram_length: u32,
    spacings: u32,
    pool_size: u32,
    count_columns: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> counts: array<atomic<u32>>;
@group(0) @binding(2) var<storage, read> tokens: array<int64>;
@group(0) @binding(3) var<storage, read> pool: array<int64>;  // sorted rows: an n-gram, then its column of the counts

// Negative, zero or positive if the tokens sort before, equal to or after the pool's entry.
fn compare(start: u32, spacing: u32, entry: u32) -> i32 {
    for (var item = 0u; item < p.gram_length; item++) {
        let token = tokens[start + item * spacing];
        let known = pool[entry * (p.gram_length + 1u) + item];
        if any(token != known) { return select(1, -1, int64_less(token, known)); }
    }
    return 0;
}

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    let start = i / p.spacings;
    let spacing = i % p.spacings + 1u;
    if i >= p.threads || start % p.row_length + (p.gram_length - 1u) * spacing >= p.row_length { return; }
    var low = 0u;
    var high = p.pool_size;
    while low < high {
        let middle = (low + high) / 2u;
        let order = compare(start, spacing, middle);
        if order == 0 {
            let column = pool[middle * (p.gram_length + 1u) + p.gram_length].x;
            atomicAdd(&counts[start / p.row_length * p.count_columns + column], 1u);
            return;
        }
        if order > 0 { low = middle + 1u; } else { high = middle; }
    }
}
