// Reduces each thread's chunk of a row to one value. The host repeats it on those values until one is left.

struct Params {
    threads: u32,
    narrow: u32,
    parts: u32,
    group_size: u32,
    width: u32,
    interleave_rows: u32,
    fold: u32,
    term: u32,
    divisor: f32,
    walks: array<Walk, 2>,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<T>;
@group(0) @binding(2) var<storage, read> x: array<T>;

fn load_term(chunk: Chunk, k: u32) -> T {
    let value = x[locate_in_chunk(chunk, k).x];
    switch p.term {
        case 0u: { return value; }
        case 1u: { return T_abs(value); }
        default: { return T_mul(value, value); }
    }
}

alias Summary = T;
fn merge_summaries(a: T, b: T) -> T { return T_fold(a, b); }

fn fold_chunk(chunk: Chunk) -> T {
    var total = load_term(chunk, chunk.part);
    var k = chunk.part + p.parts;
    // The common case, a plain sum along one axis, takes four terms at a time.
    if p.fold == 0u && p.term == 0u && p.walks[1][0].w == 0 {
        let step = p.walks[1][1].x * i32(p.parts);
        for (var address = locate_in_chunk(chunk, k).x; k + 3u * p.parts < p.width; k += 4u * p.parts) {
            total = T_add(T_add(T_add(T_add(total, x[address]), x[address + step]), x[address + 2 * step]), x[address + 3 * step]);
            address += 4 * step;
        }
    }
    for (; k < p.width; k += p.parts) {
        total = T_fold(total, load_term(chunk, k));
    }
    return total;
}

fn finalize(total: T) -> T { return T_narrow(T_apply_divisor(total), p.narrow); }

@compute @workgroup_size(GROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let chunk = get_chunk(i);
    result[get_chunk_slot(chunk)] = finalize(fold_chunk(chunk));
}

// Writes one value per thread group.
@compute @workgroup_size(GROUPED_WORKGROUP_SIZE)
fn grouped(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let i = get_grouped_thread(group, lane);
    let total = reduce_group(lane, fold_chunk(get_grouped_chunk(i)));
    if i < p.threads && i % p.group_size == 0u { result[i / p.group_size] = finalize(total); }
}
