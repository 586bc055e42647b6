// Steps of RNN, GRU or LSTM, selected by CELL. A workgroup runs one sequence in one direction for many steps.

struct Params {
    workgroups: u32,
    narrow: u32,
    first_step: u32,
    end_step: u32,
    steps: u32,
    batch: u32,
    hidden: u32,
    gates: u32,
    backward: vec2<u32>,  // by direction
    clip: f32,
    input_forget: u32,  // couples the input and forget gates
    recurrent_input: u32,  // the operand of the recurrent weights
    activations: array<vec4<f32>, 6>,  // three for each direction: the kind, alpha and beta
}

const PLAIN = 0u;
const RESET = 1u;
const QUANTIZED = 2u;

// Planes of `state`, each [directions, batch, hidden]. The hidden state alternates between planes 0 and 1.
const LSTM_STATE = 2u;
const TRANSFORMED = 3u;
const THREADS = 256u;

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;  // [steps, directions, batch, hidden]
@group(0) @binding(2) var<storage, read_write> state: array<f32>;
@group(0) @binding(3) var<storage, read> projected: array<f32>;  // [directions, steps, batch, gates, hidden]
@group(0) @binding(4) var<storage, read> weights: array<vec4<f32>>;  // [directions, from, to], one gate per component
@group(0) @binding(5) var<storage, read> biases: array<f32>;  // [directions, 2, gates, hidden]
@group(0) @binding(6) var<storage, read> peepholes: array<f32>;  // [directions, 3, hidden]
@group(0) @binding(7) var<storage, read> lengths: array<u32>;

// The bits of the largest magnitudes below and above zero.
var<workgroup> extremes: array<atomic<u32>, 2>;
var<private> direction: u32;
var<private> row: u32;
var<private> time: u32;

fn get_plane_offset(index: u32) -> u32 { return (index * p.workgroups + direction * p.batch + row) * p.hidden; }

fn activate(role: u32, x: f32) -> f32 {
    let chosen = p.activations[direction * 3u + role];
    let alpha = chosen.y;
    let beta = chosen.z;
    switch u32(chosen.x) {
        case 0u: { return alpha * f32_tanh(beta * x); }
        case 1u: { return f32_sigmoid(x); }
        case 2u: { return alpha * x + beta; }
        case 3u: { return select(x, alpha * x, x < 0.0); }
        case 4u: { return select(x, 0.0, x < alpha); }
        case 5u: { return saturate(alpha * x + beta); }
        case 6u: { return select(x, alpha * f32_expm1(x), x < 0.0); }
        case 7u: { return x / (1.0 + abs(x)); }
        default: { return f32_softplus(x); }
    }
}

fn activate_clipped(role: u32, x: f32) -> f32 { return activate(role, clamp(x, -p.clip, p.clip)); }

// Each gate's product of a plane and the recurrent weights.
fn multiply_recurrent(source: u32, unit: u32) -> vec4<f32> {
    let n = p.hidden;
    var sum = vec4<f32>();
    var w = direction * n * n + unit;
    var h = get_plane_offset(source);
    let end = h + n;
    for (; h + 4u <= end; h += 4u) {
        let block = mat4x4(weights[w], weights[w + n], weights[w + 2u * n], weights[w + 3u * n]);
        sum += block * vec4(state[h], state[h + 1u], state[h + 2u], state[h + 3u]);
        w += 4u * n;
    }
    for (; h < end; h++) {
        sum += weights[w] * state[h];
        w += n;
    }
    return sum;
}

fn load_bias(half: u32, gate: u32, unit: u32) -> f32 {
    return biases[((direction * 2u + half) * p.gates + gate) * p.hidden + unit];
}

fn load_input_term(gate: u32, unit: u32) -> f32 {
    let address = (((direction * p.steps + time) * p.batch + row) * p.gates + gate) * p.hidden + unit;
    return projected[address] + load_bias(0u, gate, unit);
}

fn sum_gate_terms(gate: u32, unit: u32, sums: vec4<f32>) -> f32 {
    return load_input_term(gate, unit) + load_bias(1u, gate, unit) + sums[gate];
}

fn rnn_prepare(step: u32, thread: u32) {}

fn rnn_next(source: u32, unit: u32) -> f32 {
    return activate_clipped(0u, sum_gate_terms(0u, unit, multiply_recurrent(source, unit)));
}

fn gru_prepare(step: u32, thread: u32) {
    for (var unit = thread; unit < p.hidden; unit += THREADS) {
        let reset = activate_clipped(0u, sum_gate_terms(1u, unit, multiply_recurrent(step % 2u, unit)));
        state[get_plane_offset(TRANSFORMED) + unit] = reset * state[get_plane_offset(step % 2u) + unit];
    }
}

fn gru_next(source: u32, unit: u32) -> f32 {
    let sums = multiply_recurrent(source, unit);
    var retrieved = load_bias(1u, 2u, unit);
    if p.recurrent_input == RESET {
        retrieved += multiply_recurrent(TRANSFORMED, unit).z;
    } else {
        retrieved = (retrieved + sums.z) * activate_clipped(0u, sum_gate_terms(1u, unit, sums));
    }
    let update = activate_clipped(0u, sum_gate_terms(0u, unit, sums));
    return (1.0 - update) * activate_clipped(1u, load_input_term(2u, unit) + retrieved) + update * state[get_plane_offset(source) + unit];
}

// Quantizes the hidden state over the whole batch, except the sequences that ended before the previous step.
fn lstm_prepare(step: u32, thread: u32) {
    if thread < 2u { atomicStore(&extremes[thread], 0u); }
    workgroupBarrier();
    let first = get_plane_offset(step % 2u) - row * p.hidden;
    for (var i = thread; i < p.batch * p.hidden; i += THREADS) {
        let h = state[first + i];
        if step <= lengths[i / p.hidden] { atomicMax(&extremes[u32(h > 0.0)], get_magnitude_bits(h)); }
    }
    workgroupBarrier();
    let below = from_bits(atomicLoad(&extremes[0]));
    let above = from_bits(atomicLoad(&extremes[1]));
    for (var unit = thread; unit < p.hidden; unit += THREADS) {
        state[get_plane_offset(TRANSFORMED) + unit] = f32_fake_quantize(state[get_plane_offset(step % 2u) + unit], -below, above);
    }
}

fn lstm_gate(gate: u32, unit: u32, sums: vec4<f32>, cell_state: f32) -> f32 {
    return activate_clipped(0u, sum_gate_terms(gate, unit, sums) + peepholes[(direction * 3u + gate) * p.hidden + unit] * cell_state);
}

fn lstm_next(source: u32, unit: u32) -> f32 {
    let sums = multiply_recurrent(select(source, TRANSFORMED, p.recurrent_input == QUANTIZED), unit);
    var cell_state = state[get_plane_offset(LSTM_STATE) + unit];
    let input_gate = lstm_gate(0u, unit, sums, cell_state);
    let forget_gate = select(lstm_gate(2u, unit, sums, cell_state), 1.0 - input_gate, p.input_forget != 0u);
    cell_state = forget_gate * cell_state + input_gate * activate_clipped(1u, sum_gate_terms(3u, unit, sums));
    state[get_plane_offset(LSTM_STATE) + unit] = cell_state;
    return lstm_gate(1u, unit, sums, cell_state) * activate(2u, cell_state);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = get_group_index(id);
    if group >= p.workgroups { return; }
    direction = group / p.batch;
    row = group % p.batch;
    let count = lengths[row];
    for (var step = p.first_step; step < p.end_step; step++) {
        time = select(step, count - 1u - step, p.backward[direction] != 0u && step < count);
        if p.recurrent_input != PLAIN {
            CELL_prepare(step, thread);
            storageBarrier();
        }
        for (var unit = thread; unit < p.hidden; unit += THREADS) {
            var h = state[get_plane_offset(step % 2u) + unit];
            if step < count {
                h = CELL_next(step % 2u, unit);
            } else if count == 0u {
                h = 0.0;
                state[get_plane_offset(LSTM_STATE) + unit] = 0.0;
            }
            state[get_plane_offset(1u - step % 2u) + unit] = h;
            y[(time * p.workgroups + group) * p.hidden + unit] = f32_narrow(select(0.0, h, step < count), p.narrow);
        }
        storageBarrier();
    }
}
