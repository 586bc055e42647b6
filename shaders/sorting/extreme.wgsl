// Finds the index of the element that sorts first in each thread's chunk of a row.
// With `has_candidates`, a row consists of the indices that the previous pass selected.

struct Params {
    threads: u32,
    parts: u32,
    width: u32,
    interleave_rows: u32,
    has_candidates: u32,
    prefer_last: u32,
    order: vec2<u32>,
    walks: array<Walk, 2>,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<int64>;
@group(0) @binding(2) var<storage, read> x: array<T>;
@group(0) @binding(3) var<storage, read> candidates: array<int64>;

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let chunk = get_chunk(i);
    var best = 0u;
    var best_key = uint64();
    for (var k = chunk.part; k < p.width; k += p.parts) {
        var index = k;
        if p.has_candidates != 0u { index = candidates[chunk.row * p.width + k].x; }
        let key = T_get_order_key(x[locate_in_chunk(chunk, index).x]);
        let wins_tie = (index > best) == (p.prefer_last != 0u);
        if k == chunk.part || select(uint64_less(key, best_key), wins_tie, uint64_equal(key, best_key)) {
            best = index;
            best_key = key;
        }
    }
    result[get_chunk_slot(chunk)] = int64(best, 0u);
}
