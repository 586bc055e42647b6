// Prefix scans along rows. Each thread scans one block of a row, starting from the fold of the preceding blocks.
// The host computes those carries by running this kernel with `totals_only` and scanning the totals.

struct Params {
    threads: u32,
    narrow: u32,
    parts: u32,
    width: u32,
    interleave_rows: u32,
    block: u32,
    fold: u32,
    totals_only: u32,
    walks: array<Walk, 2>,  // x, the result
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<T>;
@group(0) @binding(2) var<storage, read> x: array<T>;
@group(0) @binding(3) var<storage, read> carries: array<T>;

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let chunk = get_chunk(i);
    let start = chunk.part * p.block;
    var started = chunk.part > 0u && p.totals_only == 0u;
    var total = T();
    if started { total = carries[get_chunk_slot(chunk) - 1u]; }
    for (var k = start; k < min(start + p.block, p.width); k++) {
        let address = locate_in_chunk(chunk, k);
        total = select(x[address.x], T_FOLD(total, x[address.x]), started);
        started = true;
        if p.totals_only == 0u { result[address.y] = T_narrow(total, p.narrow); }
    }
    if p.totals_only != 0u { result[get_chunk_slot(chunk)] = total; }
}
