// Non-maximum suppression. A row holds the boxes of one class of one image, by descending score.
// For each block of a row, `choose` selects its boxes, and `suppress` removes the later boxes that they overlap.

struct Params {
    threads: u32,
    width: u32,
    classes: u32,
    start: u32,
    end: u32,
    max_count: u32,
    centered: u32,
    threshold: f32,
}

struct Progress {
    total: u32,
    new_count: u32,
    boxes: array<vec4<f32>, 64>,  // the `new_count` boxes selected from this block; `_BLOCK` in suppression.py
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> is_selected: array<u32>;
@group(0) @binding(2) var<storage, read_write> progress: array<Progress>;
@group(0) @binding(3) var<storage, read> boxes: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read> indices: array<u32>;

// Returns the minimum and maximum corners.
fn load_box(row: u32, position: u32) -> vec4<f32> {
    let box = boxes[row / p.classes * p.width + indices[row * p.width + position]];
    if p.centered != 0u { return vec4(box.xy - box.zw * 0.5, box.xy + box.zw * 0.5); }
    return vec4(min(box.xy, box.zw), max(box.xy, box.zw));
}

fn compute_area(box: vec4<f32>) -> f32 { return max(box.z - box.x, 0.0) * max(box.w - box.y, 0.0); }

fn is_suppressed(row: u32, box: vec4<f32>) -> bool {
    for (var k = 0u; k < progress[row].new_count; k++) {
        let other = progress[row].boxes[k];
        let overlap = compute_area(vec4(max(box.xy, other.xy), min(box.zw, other.zw)));
        if overlap > p.threshold * (compute_area(box) + compute_area(other) - overlap) { return true; }
    }
    return false;
}

@compute @workgroup_size(GROUP_SIZE)
fn choose(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = get_thread_index(id);
    if row >= p.threads { return; }
    if p.start == 0u { progress[row].total = 0u; }
    progress[row].new_count = 0u;
    for (var position = p.start; position < p.end; position++) {
        let box = load_box(row, position);
        if is_selected[row * p.width + position] != 0u && progress[row].total < p.max_count && !is_suppressed(row, box) {
            progress[row].boxes[progress[row].new_count] = box;
            progress[row].new_count++;
            progress[row].total++;
        } else {
            is_selected[row * p.width + position] = 0u;
        }
    }
}

@compute @workgroup_size(GROUP_SIZE)
fn suppress(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = get_thread_index(id);
    if i >= p.threads { return; }
    let row = i / (p.width - p.end);
    let position = p.end + i % (p.width - p.end);
    if is_suppressed(row, load_box(row, position)) { is_selected[row * p.width + position] = 0u; }
}
