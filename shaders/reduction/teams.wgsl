// Reduces the chunks of a row in workgroup memory. A thread group is `p.group_size` consecutive threads, a power of two.
// The kernel supplies the type `Summary` and the function `merge_summaries`.

const GROUPED_WORKGROUP_SIZE = 256u;

var<workgroup> partial_summaries: array<Summary, GROUPED_WORKGROUP_SIZE>;

// Surplus threads repeat the last thread's work, because they must reach the barriers.
fn get_grouped_thread(group: vec3<u32>, lane: u32) -> u32 { return get_group_index(group) * GROUPED_WORKGROUP_SIZE + lane; }
fn get_grouped_chunk(thread: u32) -> Chunk { return get_chunk(min(thread, p.threads - 1u)); }

fn reduce_group(lane: u32, own: Summary) -> Summary {
    let member = lane & (p.group_size - 1u);
    partial_summaries[lane] = own;
    workgroupBarrier();
    for (var distance = p.group_size / 2u; distance > 0u; distance /= 2u) {
        if member < distance { partial_summaries[lane] = merge_summaries(partial_summaries[lane], partial_summaries[lane + distance]); }
        workgroupBarrier();
    }
    return partial_summaries[lane - member];
}
