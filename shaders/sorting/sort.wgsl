// A stable merge sort of the indices in each row. Each element finds its position by binary searches.

struct Params {
    threads: u32,
    width: u32,
    run: u32,  // `indices` holds sorted runs of this length; it is not read while that is 1
    merged_run: u32,
    order: vec2<u32>,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<u32>;
@group(0) @binding(2) var<storage, read> x: array<T>;
@group(0) @binding(3) var<storage, read> indices: array<u32>;

// `row` is where the row starts.
fn get_sorted_index(row: u32, position: u32) -> u32 {
    if p.run == 1u { return position; }
    return indices[row + position];
}

// Counts the elements of the run at `start` that sort before `key` or, with `ties`, not after it.
fn count_before(row: u32, start: u32, key: uint64, ties: bool) -> u32 {
    var low = start;
    var high = min(start + p.run, p.width);
    while low < high {
        let middle = (low + high) / 2u;
        let other = T_get_order_key(x[row + get_sorted_index(row, middle)]);
        if select(uint64_less(other, key), ties, uint64_equal(other, key)) {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    return low - start;
}

@compute @workgroup_size(GROUP_SIZE)
fn merge(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let position = i % p.width;
    let row = i - position;
    let index = get_sorted_index(row, position);
    let key = T_get_order_key(x[row + index]);
    let own = position - position % p.run;
    let first = position - position % p.merged_run;
    var merged_position = first + position - own;
    for (var start = first; start < min(first + p.merged_run, p.width); start += p.run) {
        if start != own { merged_position += count_before(row, start, key, start < own); }
    }
    result[row + merged_position] = index;
}

// For sorted rows: the start and end of the range that equals each element.
@compute @workgroup_size(GROUP_SIZE)
fn bounds(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let element = i / 2u;
    result[i] = count_before(element - element % p.width, 0u, T_get_order_key(x[element]), i % 2u == 1u);
}
