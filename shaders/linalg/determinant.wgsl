// One step of Gaussian elimination on a batch of square matrices. The result has one row and one column fewer.

struct Params {
    threads: u32,
    dimension: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;
@group(0) @binding(2) var<storage, read_write> pivot_rows: array<u32>;
@group(0) @binding(3) var<storage, read> matrices: array<f32>;
@group(0) @binding(4) var<storage, read> products: array<f32>;  // of the earlier pivots

fn load_element(matrix: u32, row: u32, column: u32) -> f32 {
    return matrices[(matrix * p.dimension + row) * p.dimension + column];
}

// The pivot is the element of largest magnitude in the first column. A row swap negates the determinant.
@compute @workgroup_size(GROUP_SIZE)
fn choose_pivot(@builtin(global_invocation_id) id: vec3<u32>) {
    let matrix = get_thread_index(id);
    if matrix >= p.threads { return; }
    var best = 0u;
    for (var row = 1u; row < p.dimension; row++) {
        if get_magnitude_bits(load_element(matrix, row, 0u)) > get_magnitude_bits(load_element(matrix, best, 0u)) { best = row; }
    }
    pivot_rows[matrix] = best;
    result[matrix] = products[matrix] * load_element(matrix, best, 0u) * select(-1.0, 1.0, best == 0u);
}

@compute @workgroup_size(GROUP_SIZE)
fn eliminate(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let minor = p.dimension - 1u;
    let matrix = i / (minor * minor);
    let top = pivot_rows[matrix];
    let position = i / minor % minor + 1u;
    let row = select(position, 0u, position == top);
    let column = i % minor + 1u;
    let pivot = load_element(matrix, top, 0u);
    let factor = select(load_element(matrix, row, 0u) / pivot, 0.0, pivot == 0.0);
    result[i] = load_element(matrix, row, column) - factor * load_element(matrix, top, column);
}
