// Thread indices, and addressing of strided views.

const GROUP_SIZE = 64u;
// Workgroups are dispatched in rows, since one dimension holds only 65,535. The last row may have surplus workgroups.
const GROUPS_PER_ROW = 1024u;

// From @builtin(global_invocation_id), in a kernel whose workgroup size is GROUP_SIZE.
fn get_thread_index(id: vec3<u32>) -> u32 {
    return id.y * GROUPS_PER_ROW * GROUP_SIZE + id.x;
}

// From @builtin(workgroup_id).
fn get_group_index(id: vec3<u32>) -> u32 {
    return id.y * GROUPS_PER_ROW + id.x;
}

// Up to three views of one shape, in x, y and z. Row 0 has their offsets, and in w the rank minus 1.
// The other rows are the axes, innermost first: the strides, and in w the dimension.
alias Walk = array<vec4<i32>, 9>;

// An address in each view, and the index within the axes that are not yet added to it.
struct Cursor { address: vec3<i32>, remainder: u32 }

fn add_axis(cursor: Cursor, axis: vec4<i32>) -> Cursor {
    let outer = cursor.remainder / u32(axis.w);
    return Cursor(cursor.address + axis.xyz * i32(cursor.remainder - outer * u32(axis.w)), outer);
}

// Returns the address of the element with row-major `index` in each view of `p.walks[which]`.
// It is unrolled, because lavapipe compiles and runs a uniform load with a loop's index as a gather.
fn locate(which: u32, index: u32) -> vec3<i32> {
    let head = p.walks[which][0];
    var cursor = Cursor(head.xyz, index);
    if head.w > 0 {
        cursor = add_axis(cursor, p.walks[which][1]);
        if head.w > 1 { cursor = add_axis(cursor, p.walks[which][2]); }
        if head.w > 2 {
            cursor = add_axis(cursor, p.walks[which][3]);
            if head.w > 3 { cursor = add_axis(cursor, p.walks[which][4]); }
            if head.w > 4 { cursor = add_axis(cursor, p.walks[which][5]); }
            if head.w > 5 { cursor = add_axis(cursor, p.walks[which][6]); }
            if head.w > 6 { cursor = add_axis(cursor, p.walks[which][7]); }
        }
    }
    return cursor.address + p.walks[which][head.w + 1].xyz * i32(cursor.remainder);
}
