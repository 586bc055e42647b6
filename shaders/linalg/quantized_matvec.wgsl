// MatMulNBits for a few rows, as in decoding. It reads the packed weights directly, without dequantizing them first.
// A thread accumulates four columns, one chunk at a time. A chunk is 128 bits of one column's codes, within one block.
// CODE is `nibbles` or `bytes`. INPUT is `plain`, or `normalized` for an RMS norm of `a`, which scales the finished sums.
// With `p.gate_columns`, the weights are a gate and an up projection, and the result is SiLU(gate) · up. A thread then has
// two columns of each.

struct Params {
    workgroups: u32,
    narrow: u32,
    columns: u32,  // of the result
    gate_columns: vec4<u32>,  // where the gate's columns start, twice, and the up projection's; all 0 without a gate
    row_workgroups: u32,  // the workgroups for one row of `a`
    lanes: u32,  // the threads that share four columns in `split`; a power of two
    chunks: u32,  // per sum
    chunk_quads: u32,  // quads of `a` per chunk
    block_shift: u32,  // log2 of the chunks per block
    blocks: u32,
    bits: u32,
    zero_point_format: u32,
    addend_kind: u32,  // 0 for none
    epsilon: f32,
}

const BIAS = 1u;  // one value per column
const RESIDUAL = 2u;  // one value per result, added after rounding

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;
@group(0) @binding(2) var<storage, read> a: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read> packed_codes: array<vec4<u32>>;
@group(0) @binding(4) var<storage, read> scales: array<f32>;
@group(0) @binding(5) var<storage, read> zeros: array<u32>;
@group(0) @binding(6) var<storage, read> addend: array<f32>;
@group(0) @binding(7) var<storage, read> norm_scale: array<vec4<f32>>;

var<private> row_start: u32;  // in quads of `a`
var<private> squares: vec4<f32>;  // of the quads that this thread has loaded

fn plain_load(quad: u32) -> vec4<f32> { return a[row_start + quad]; }
fn normalized_load(quad: u32) -> vec4<f32> {
    let x = a[row_start + quad];
    squares += x * x;
    return x * norm_scale[quad];
}

// `square_sum` covers the whole row.
fn plain_get_factor(square_sum: f32) -> f32 { return 1.0; }
fn normalized_get_factor(square_sum: f32) -> f32 {
    return inverseSqrt(square_sum / f32(4u * p.chunks * p.chunk_quads) + p.epsilon);
}

// One code of each of four columns, minus their zero points. Signed conversion is the faster one on a CPU.
fn center(words: vec4<u32>, shift: u32, mask: u32, zero: vec4<f32>) -> vec4<f32> {
    return vec4<f32>(vec4<i32>((words >> vec4(shift)) & vec4(mask))) - zero;
}

// Multiplies four consecutive codes of each column by a quad of `a`.
fn multiply_quad(words: vec4<u32>, bits: u32, x: vec4<f32>, zero: vec4<f32>) -> vec4<f32> {
    let mask = (1u << bits) - 1u;
    return x.x * center(words, 0u, mask, zero) + x.y * center(words, bits, mask, zero)
        + x.z * center(words, 2u * bits, mask, zero) + x.w * center(words, 3u * bits, mask, zero);
}

// `words` is word `index` of the chunk of each column, and `start` the chunk's first quad in the row of `a`.
fn nibbles_multiply(words: vec4<u32>, start: u32, index: u32, zero: vec4<f32>) -> vec4<f32> {
    return multiply_quad(words, 4u, INPUT_load(start + 2u * index), zero)
        + multiply_quad(words >> vec4(16u), 4u, INPUT_load(start + 2u * index + 1u), zero);
}
fn bytes_multiply(words: vec4<u32>, start: u32, index: u32, zero: vec4<f32>) -> vec4<f32> {
    return multiply_quad(words, 8u, INPUT_load(start + index), zero);
}

fn is_gated() -> bool { return p.gate_columns.x != p.gate_columns.z; }

// The result's columns for the threads with the number `team` in a row.
fn get_columns(team: u32) -> vec4<u32> {
    return select(4u * team + vec4(0u, 1u, 2u, 3u), 2u * team + vec4(0u, 1u, 0u, 1u), is_gated());
}

fn sum_chunks(row: u32, team: u32, first_chunk: u32, chunk_step: u32) -> vec4<f32> {
    let column = min(get_columns(team), vec4(p.columns - 1u)) + p.gate_columns;
    row_start = row * p.chunks * p.chunk_quads;
    var sum = vec4(0.0);
    for (var chunk = first_chunk; chunk < p.chunks; chunk += chunk_step) {
        let block = chunk >> p.block_shift;
        let address = column * (p.blocks << p.block_shift) + chunk;
        let x = packed_codes[address.x];
        let y = packed_codes[address.y];
        let z = packed_codes[address.z];
        let w = packed_codes[address.w];
        let zero = ZERO_load_zero_points(column, block);
        let start = chunk * p.chunk_quads;
        let products = CODE_multiply(vec4(x.x, y.x, z.x, w.x), start, 0u, zero)
            + CODE_multiply(vec4(x.y, y.y, z.y, w.y), start, 1u, zero)
            + CODE_multiply(vec4(x.z, y.z, z.z, w.z), start, 2u, zero)
            + CODE_multiply(vec4(x.w, y.w, z.w, w.w), start, 3u, zero);
        let scale = column * p.blocks + block;
        sum += products * vec4(scales[scale.x], scales[scale.y], scales[scale.z], scales[scale.w]);
    }
    return sum;
}

// ZERO is `implicit` or `explicit`.
fn implicit_load_zero_points(column: vec4<u32>, block: u32) -> vec4<f32> { return vec4(f32(1u << (p.bits - 1u))); }
fn explicit_load_zero_points(column: vec4<u32>, block: u32) -> vec4<f32> {
    return vec4(
        load_zero_point(column.x, block), load_zero_point(column.y, block),
        load_zero_point(column.z, block), load_zero_point(column.w, block),
    );
}
fn load_zero_point(column: u32, block: u32) -> f32 {
    return decode_zero_point(zeros[locate_zero_point(column, block)], block);
}

fn store_sum(row: u32, team: u32, sums: vec4<f32>, component: u32) {
    let column = get_columns(team)[component];
    if column >= p.columns || (is_gated() && component >= 2u) { return; }
    let index = row * p.columns + column;
    var value = sums[component];
    if is_gated() {
        let gate = f32_narrow(value, p.narrow);
        value = gate * f32_sigmoid(gate) * f32_narrow(sums[component + 2u], p.narrow);
    }
    if p.addend_kind == BIAS { value += addend[column]; }
    if p.addend_kind == RESIDUAL { value = f32_narrow(value, p.narrow) + addend[index]; }
    result[index] = f32_narrow(value, p.narrow);
}

// For software adapters, where barriers are slow. A workgroup has one row, so it loads `a` once for all its threads.
@compute @workgroup_size(GROUP_SIZE)
fn direct(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = get_group_index(id);
    if group >= p.workgroups { return; }
    let row = group / p.row_workgroups;
    let team = group % p.row_workgroups * GROUP_SIZE + thread;
    var sums = sum_chunks(row, team, 0u, 1u);
    sums *= INPUT_get_factor(dot(squares, vec4(1.0)));
    for (var component = 0u; component < 4u; component++) { store_sum(row, team, sums, component); }
}

var<workgroup> partial_sums: array<vec4<f32>, GROUP_SIZE>;
var<workgroup> partial_squares: array<f32, GROUP_SIZE>;

// For GPUs. `p.lanes` threads, at least four, split the chunks of four columns, so that their loads coalesce.
@compute @workgroup_size(GROUP_SIZE)
fn split(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = get_group_index(id);
    if group >= p.workgroups { return; }
    let row = group / p.row_workgroups;
    let lane = thread % p.lanes;
    let team = (group % p.row_workgroups * GROUP_SIZE + thread) / p.lanes;
    partial_sums[thread] = sum_chunks(row, team, lane, p.lanes);
    partial_squares[thread] = dot(squares, vec4(1.0));
    workgroupBarrier();
    for (var distance = p.lanes / 2u; distance > 0u; distance /= 2u) {
        if lane < distance {
            partial_sums[thread] += partial_sums[thread + distance];
            partial_squares[thread] += partial_squares[thread + distance];
        }
        workgroupBarrier();
    }
    if lane >= 4u { return; }
    let first = thread - lane;
    store_sum(row, team, partial_sums[first] * INPUT_get_factor(partial_squares[first]), lane);
}
