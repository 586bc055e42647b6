// Divides rows among threads. A row is the set of elements that one result depends on. Each of its `p.parts` threads
// takes a chunk: every `p.parts`-th of its `p.width` elements. Walk 0 locates a row, and walk 1 an element in it.

struct Chunk {
    row: u32,
    part: u32,
    origin: vec3<i32>,
}

// Consecutive threads read consecutive elements: within a row or, with `p.interleave_rows`, of consecutive rows.
fn get_chunk(thread: u32) -> Chunk {
    let rows = p.threads / p.parts;
    let position = select(vec2(thread / p.parts, thread % p.parts), vec2(thread % rows, thread / rows), p.interleave_rows != 0u);
    return Chunk(position.x, position.y, locate(0u, position.x));
}

// Returns the address of the row's element `k` in each view.
fn locate_in_chunk(chunk: Chunk, k: u32) -> vec3<i32> {
    if p.walks[1][0].w == 0 { return chunk.origin + p.walks[1][1].xyz * i32(k); }
    return chunk.origin + locate(1u, k);
}

// Returns the index of the thread's partial result.
fn get_chunk_slot(chunk: Chunk) -> u32 { return chunk.row * p.parts + chunk.part; }
