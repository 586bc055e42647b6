// Helpers of the kernels that read images.

const LINEAR = 1u;  // 0 is nearest, and 2 cubic

fn get_volume(dimensions: vec3<i32>) -> i32 { return dimensions.x * dimensions.y * dimensions.z; }
fn flatten_cell(cell: vec3<i32>, dimensions: vec3<i32>) -> i32 { return (cell.x * dimensions.y + cell.y) * dimensions.z + cell.z; }
fn unflatten_offset(offset: i32, dimensions: vec3<i32>) -> vec3<i32> {
    return vec3(offset / (dimensions.y * dimensions.z), offset / dimensions.z, offset) % dimensions;
}

// The weight of an element at some distance: a triangle, or Keys' cubic with the coefficient `steepness`.
fn compute_filter_weight(mode: u32, distance: f32, cubic_coefficient: f32) -> f32 {
    let d = abs(distance);
    if mode == LINEAR { return max(1.0 - d, 0.0); }
    let near = ((cubic_coefficient + 2.0) * d - (cubic_coefficient + 3.0)) * d * d + 1.0;
    let far = cubic_coefficient * (d - 1.0) * (d - 2.0) * (d - 2.0);
    return select(select(0.0, far, d < 2.0), near, d <= 1.0);
}

// For the elementwise map: the coordinate from -1 to 1 of element `index` of `p.alpha`. `p.beta` is align_corners.
fn i32_to_grid_coordinate(index: i32) -> f32 {
    let span = p.alpha - f32(p.beta != 0.0);
    return select(divide_rounded(f32(2 * index + 1) - p.alpha, span), -1.0, span == 0.0);
}
