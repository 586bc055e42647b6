// Moves each row of the updates to its destination, a row of the result, which starts as a copy of the data.

const FAN_IN = 16u;
const ADD = 0u;
const MUL = 1u;
const MAX = 2u;
const MIN = 3u;  // any other reduction keeps the last update

struct Params {
    threads: u32,  // one for each element of the updates
    width: u32,  // of a row
    reduction: u32,
    span: u32,  // the length of the blocks that earlier passes have folded
    narrow: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<T>;
@group(0) @binding(2) var<storage, read> destinations: array<u32>;
@group(0) @binding(3) var<storage, read> updates: array<T>;
@group(0) @binding(4) var<storage, read_write> partials: array<T>;  // starts as a copy of the updates
@group(0) @binding(5) var<storage, read> order: array<u32>;  // the rows of the updates, sorted by destination
@group(0) @binding(6) var<storage, read_write> claims: array<atomic<u32>>;  // starts as zeros
@group(0) @binding(7) var<storage, read> last_rows: array<u32>;  // the finished `claims`

// Finds the last row of the updates for each destination, so that repeated indices give a deterministic result.
@compute @workgroup_size(GROUP_SIZE)
fn claim(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = get_thread_index(id);
    if row < p.threads { atomicMax(&claims[destinations[row]], row); }
}

@compute @workgroup_size(GROUP_SIZE)
fn replace(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let destination = destinations[i / p.width];
    if last_rows[destination] == i / p.width { result[destination * p.width + i % p.width] = updates[i]; }
}

fn combine(a: T, b: T) -> T {
    switch p.reduction {
        case ADD: { return T_add(a, b); }
        case MUL: { return T_mul(a, b); }
        case MAX: { return T_max(a, b); }
        case MIN: { return T_min(a, b); }
        default: { return b; }
    }
}

// One level of a tree reduction over the sorted rows, which needs no atomics and has a fixed order. In each block, the
// first row of a destination accumulates the others. The level whose block holds all rows updates the result.
@compute @workgroup_size(GROUP_SIZE)
fn fold(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let position = i / p.width;
    let column = i % p.width;
    let rows = p.threads / p.width;
    let block = FAN_IN * p.span;
    let destination = destinations[order[position]];
    if position % block != 0u && destinations[order[position - 1u]] == destination { return; }

    let own = order[position] * p.width + column;
    var total = partials[own];
    let end = min(position - position % block + block, rows);
    for (var next = position - position % p.span + p.span; next < end; next += p.span) {
        if destinations[order[next]] != destination { break; }
        total = combine(total, partials[order[next] * p.width + column]);
    }
    if block < rows {
        partials[own] = total;
    } else {
        let address = destination * p.width + column;
        result[address] = T_narrow(combine(result[address], total), p.narrow);
    }
}
