// The pairing of a head's first `2 * p.pairs` elements in a rotary embedding.

struct Rotation {
    pair: u32,  // selects the angle
    partner: u32,  // the column of the pair's other element
    sign: f32,  // of the partner's term
}

fn get_rotation(column: u32) -> Rotation {
    let distance = select(p.pairs, 1u, p.interleaved != 0u);
    let pair = select(column % p.pairs, column / 2u, p.interleaved != 0u);
    let is_first = column / distance % 2u == 0u;
    return Rotation(pair, select(column - distance, column + distance, is_first), select(1.0, -1.0, is_first));
}
