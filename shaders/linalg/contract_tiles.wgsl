// The tiled form of contract.wgsl, for 32-bit types. Rows are the output axes along which only `a` varies, columns
// those along which only `b` varies, and the other axes are the batch. A thread accumulates in registers, in 4 x 4
// blocks that form two block columns, `near` and `far`.
// Rows and columns past the end repeat the last one, and are not stored.

struct Params {
    workgroups: u32,
    narrow: u32,
    has_bias: u32,
    outputs: u32,
    depth: u32,
    part_depth: u32,
    batches: u32,
    dimensions: vec2<u32>,  // rows and columns
    tiles: vec2<u32>,
    along_depth: vec2<u32>,  // whether `a`, and `b`, is contiguous along the summed axis
    walks: array<Walk, 5>,
}

const ROW_WALK = 0u;  // a, bias, result
const COLUMN_WALK = 1u;  // b, bias, result
const DEPTH_WALK = 2u;  // a, b
const BATCH_WALK = 3u;  // a, b
const OUTPUT_WALK = 4u;  // bias and result, along the batch

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<T>;
@group(0) @binding(2) var<storage, read> a: array<T>;
@group(0) @binding(3) var<storage, read> b: array<T>;
@group(0) @binding(4) var<storage, read> bias: array<T>;

alias Quad = vec4<T>;
struct Block { x: Quad, y: Quad, z: Quad, w: Quad }

// Indexed by constants only, so that it stays in registers without loop unrolling.
var<private> sums: array<Block, 8>;

struct Tile {
    corner: vec2<u32>,  // the first row and column
    inputs: vec2<i32>,  // the batch entry's offsets in `a` and `b`
    outputs: vec2<i32>,  // and in `bias` and `result`
    first: u32,  // the range of terms
    end: u32,
}

fn find_tile(group: u32, size: vec2<u32>) -> Tile {
    let matrix = group / (p.tiles.x * p.tiles.y);
    let part = matrix / p.batches;
    return Tile(
        vec2(group % p.tiles.x, group / p.tiles.x % p.tiles.y) * size,
        locate(BATCH_WALK, matrix % p.batches).xy,
        locate(OUTPUT_WALK, matrix % p.batches).xy + vec2(0, i32(part * p.outputs)),
        part * p.part_depth,
        min((part + 1u) * p.part_depth, p.depth),
    );
}

struct Addresses { input: vec4<i32>, bias: vec4<i32>, result: vec4<i32> }

fn get_four_indices(first: u32, spacing: u32) -> vec4<u32> { return first + spacing * vec4(0u, 1u, 2u, 3u); }

// `p.walks[which][row]` by constant indices, which lavapipe compiles several times faster.
fn get_axis(which: u32, row: i32) -> vec4<i32> {
    var axis = p.walks[which][1];
    axis = select(axis, p.walks[which][2], row == 2);
    axis = select(axis, p.walks[which][3], row == 3);
    axis = select(axis, p.walks[which][4], row == 4);
    axis = select(axis, p.walks[which][5], row == 5);
    axis = select(axis, p.walks[which][6], row == 6);
    axis = select(axis, p.walks[which][7], row == 7);
    axis = select(axis, p.walks[which][8], row == 8);
    return axis;
}

// `locate` for four rows, or four columns.
fn locate_four(which: u32, indices: vec4<u32>) -> Addresses {
    var address = Addresses();
    var remainder = min(indices, vec4(p.dimensions[which] - 1u));
    let last = p.walks[which][0].w + 1;
    for (var row = 1; row <= last; row++) {
        let axis = get_axis(which, row);
        var outer = vec4(0u);
        if row < last { outer = remainder / u32(axis.w); }
        let steps = vec4<i32>(remainder - outer * u32(axis.w));
        address = Addresses(address.input + steps * axis.x, address.bias + steps * axis.y, address.result + steps * axis.z);
        remainder = outer;
    }
    return address;
}

fn load_a(address: vec4<i32>) -> Quad { return Quad(a[address.x], a[address.y], a[address.z], a[address.w]); }
fn load_b(address: vec4<i32>) -> Quad { return Quad(b[address.x], b[address.y], b[address.z], b[address.w]); }

fn f32_multiply_add(x: f32, y: Quad, sum: Quad) -> Quad { return fma(Quad(x), y, sum); }
fn i32_multiply_add(x: i32, y: Quad, sum: Quad) -> Quad { return x * y + sum; }

fn add_products(block: Block, left: Quad, right: Quad) -> Block {
    return Block(
        T_multiply_add(left.x, right, block.x),
        T_multiply_add(left.y, right, block.y),
        T_multiply_add(left.z, right, block.z),
        T_multiply_add(left.w, right, block.w),
    );
}

fn accumulate(down: u32, left: Quad, near: Quad, far: Quad) {
    sums[2u * down] = add_products(sums[2u * down], left, near);
    sums[2u * down + 1u] = add_products(sums[2u * down + 1u], left, far);
}

fn narrow_values(value: T) -> T { return T_narrow(value, p.narrow); }

fn store_row(values: Quad, start: vec2<i32>, columns: Addresses, inside: vec4<bool>) {
    var y = values;
    if p.has_bias != 0u {
        let address = start.x + columns.bias;
        y += Quad(bias[address.x], bias[address.y], bias[address.z], bias[address.w]);
    }
    if p.narrow != 0u {
        y = Quad(narrow_values(y.x), narrow_values(y.y), narrow_values(y.z), narrow_values(y.w));
    }
    let address = start.y + columns.result;
    if inside.x { result[address.x] = y.x; }
    if inside.y { result[address.y] = y.y; }
    if inside.z { result[address.z] = y.z; }
    if inside.w { result[address.w] = y.w; }
}

// A thread's rows and columns start at `first` and are `spacing` apart. Blocks and their rows are rotated to the
// front, which keeps the code short and the indices constant.
fn store(tile: Tile, blocks: u32, first: vec2<u32>, spacing: vec2<u32>) {
    for (var index = 0u; index < blocks; index++) {
        let corner = first + 4u * spacing * vec2(index / 2u, index % 2u);
        let column_indices = get_four_indices(corner.y, spacing.y);
        let columns = locate_four(COLUMN_WALK, column_indices);
        var rows = locate_four(ROW_WALK, get_four_indices(corner.x, spacing.x));
        var block = sums[0];
        for (var row = corner.x; row < min(corner.x + 4u * spacing.x, p.dimensions.x); row += spacing.x) {
            store_row(block.x, tile.outputs + vec2(rows.bias.x, rows.result.x), columns, column_indices < p.dimensions.yyyy);
            block = Block(block.y, block.z, block.w, Quad());
            rows = Addresses(rows.input, rows.bias.yzwx, rows.result.yzwx);
        }
        sums = array(sums[1], sums[2], sums[3], sums[4], sums[5], sums[6], sums[7], Block());
    }
}

// For software adapters, where a workgroup is one SIMD vector and barriers are slow. Its threads share their rows, so
// an element of `a` is loaded once for all of them. A tile is 16 x 64.

const LANES = 8u;

fn locate_rows(tile: Tile, down: u32) -> vec4<i32> {
    return tile.inputs.x + locate_four(ROW_WALK, get_four_indices(tile.corner.x + 4u * down, 1u)).input;
}

fn multiply_loaded(rows: array<vec4<i32>, 4>, near: vec4<i32>, far: vec4<i32>, address: vec2<i32>) {
    let right = load_b(near + address.y);
    let further = load_b(far + address.y);
    accumulate(0u, load_a(rows[0] + address.x), right, further);
    accumulate(1u, load_a(rows[1] + address.x), right, further);
    accumulate(2u, load_a(rows[2] + address.x), right, further);
    accumulate(3u, load_a(rows[3] + address.x), right, further);
}

@compute @workgroup_size(LANES)
fn direct(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    if get_group_index(id) >= p.workgroups { return; }
    let tile = find_tile(get_group_index(id), vec2(16u, 8u * LANES));
    let column = tile.corner.y + lane;
    let rows = array(locate_rows(tile, 0u), locate_rows(tile, 1u), locate_rows(tile, 2u), locate_rows(tile, 3u));
    let near = tile.inputs.y + locate_four(COLUMN_WALK, get_four_indices(column, LANES)).input;
    let far = tile.inputs.y + locate_four(COLUMN_WALK, get_four_indices(column + 4u * LANES, LANES)).input;
    let inner = p.walks[DEPTH_WALK][1];
    let run = u32(inner.w);
    for (var k = tile.first; k < tile.end;) {
        var address = locate(DEPTH_WALK, k).xy;
        let stop = min((k / run + 1u) * run, tile.end);
        for (; k < stop; k++) {
            multiply_loaded(rows, near, far, address);
            address += inner.xy;
        }
    }
    store(tile, 8u, vec2(tile.corner.x, column), vec2(1u, LANES));
}

// For GPUs. A tile is 64 x 128. Its 16 x 16 threads multiply 16 terms from workgroup memory while they load the
// next 16.

const EDGE = 16u;

var<workgroup> staged_rows: array<Quad, EDGE * EDGE>;
var<workgroup> staged_near: array<Quad, EDGE * EDGE>;
var<workgroup> staged_far: array<Quad, EDGE * EDGE>;

// The workgroup memory index of a term of four rows or columns. The XOR swizzle avoids bank conflicts.
fn get_slot(quad: u32, term: u32) -> u32 { return term * EDGE + (quad ^ (term & 3u)); }

fn multiply_staged(thread: vec2<u32>, term: u32) {
    let columns = get_slot(thread.y, term);
    accumulate(0u, staged_rows[get_slot(thread.x, term)], staged_near[columns], staged_far[columns]);
}

fn multiply_four_staged(thread: vec2<u32>, term: u32) {
    multiply_staged(thread, term);
    multiply_staged(thread, term + 1u);
    multiply_staged(thread, term + 2u);
    multiply_staged(thread, term + 3u);
}

@compute @workgroup_size(EDGE * EDGE)
fn staged(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    if get_group_index(id) >= p.workgroups { return; }
    let tile = find_tile(get_group_index(id), EDGE * vec2(4u, 8u));
    let thread = vec2(index / EDGE, index % EDGE);
    // The elements that this thread loads, of `a` in x and of `b` in y, chosen so that loads coalesce.
    let quad = select(thread.yy, thread.xx, p.along_depth != vec2(0u));
    let term = select(thread.xx, thread.yy, p.along_depth != vec2(0u));
    let first = tile.corner + quad;
    let rows = tile.inputs.x + locate_four(ROW_WALK, get_four_indices(first.x, EDGE)).input;
    let near = tile.inputs.y + locate_four(COLUMN_WALK, get_four_indices(first.y, EDGE)).input;
    let far = tile.inputs.y + locate_four(COLUMN_WALK, get_four_indices(first.y + 4u * EDGE, EDGE)).input;
    for (var k = tile.first; k < tile.end + EDGE; k += EDGE) {
        var loaded = Block();
        if k + term.x < tile.end { loaded.x = load_a(rows + locate(DEPTH_WALK, k + term.x).x); }
        if k + term.y < tile.end {
            let address = locate(DEPTH_WALK, k + term.y).y;
            loaded.y = load_b(near + address);
            loaded.z = load_b(far + address);
        }
        if k > tile.first {
            multiply_four_staged(thread, 0u);
            multiply_four_staged(thread, 4u);
            multiply_four_staged(thread, 8u);
            multiply_four_staged(thread, 12u);
        }
        workgroupBarrier();
        staged_rows[get_slot(quad.x, term.x)] = loaded.x;
        staged_near[get_slot(quad.y, term.y)] = loaded.y;
        staged_far[get_slot(quad.y, term.y)] = loaded.z;
        workgroupBarrier();
    }
    store(tile, 2u, tile.corner + thread, vec2(EDGE));
}
