// The fragments of chain.wgsl. Each use is linked as a separate copy, with its own types, buffer and attributes.

// The bits of four elements. A buffer's size is a multiple of a quad, so a tensor's last quad may extend past its end.
alias Quad = vec4<u32>;

@group(0) @binding(SLOT) var<storage, read> quads: array<Quad>;
@group(0) @binding(SLOT) var<storage, read> elements: array<u32>;
@group(0) @binding(SLOT) var<storage, read_write> result: array<Quad>;

fn load_constant(bits: i32) -> Quad { return Quad(bitcast<u32>(bits)); }

fn load_aligned(address: vec4<i32>) -> Quad { return quads[u32(address.x) / 4u]; }

fn load_scattered(address: vec4<i32>) -> Quad {
    let first = elements[address.x];
    if all(address == address.xxxx) { return Quad(first); }
    return Quad(first, elements[address.y], elements[address.z], elements[address.w]);
}

fn store(i: u32, value: Quad) { result[i] = value; }

// The fields of map.wgsl's parameters that library functions read.
struct Attributes { alpha: f32, beta: f32, narrow: u32 }
var<private> p: Attributes;

fn set_attributes(step: vec4<f32>) { p = Attributes(step.x, step.y, u32(step.z)); }

// The branch also stops a compiler from contracting steps, so each rounds as it does in its own dispatch.
fn narrow_values(x: R, y: R, z: R, w: R) -> Quad {
    if p.narrow == 0u { return bitcast<Quad>(vec4(x, y, z, w)); }
    return bitcast<Quad>(vec4(R_narrow(x, p.narrow), R_narrow(y, p.narrow), R_narrow(z, p.narrow), R_narrow(w, p.narrow)));
}

fn apply_unary(a: u32) -> R { return R(T_FUNCTION(bitcast<T>(a))); }
fn apply_binary(a: u32, b: u32) -> R { return R(T_FUNCTION(bitcast<T>(a), bitcast<U>(b))); }
fn apply_ternary(a: u32, b: u32, c: u32) -> R { return R(T_FUNCTION(bitcast<T>(a), bitcast<U>(b), bitcast<V>(c))); }

fn unary(step: vec4<f32>, a: Quad) -> Quad {
    set_attributes(step);
    return narrow_values(apply_unary(a.x), apply_unary(a.y), apply_unary(a.z), apply_unary(a.w));
}

fn binary(step: vec4<f32>, a: Quad, b: Quad) -> Quad {
    set_attributes(step);
    return narrow_values(apply_binary(a.x, b.x), apply_binary(a.y, b.y), apply_binary(a.z, b.z), apply_binary(a.w, b.w));
}

fn ternary(step: vec4<f32>, a: Quad, b: Quad, c: Quad) -> Quad {
    set_attributes(step);
    return narrow_values(apply_ternary(a.x, b.x, c.x), apply_ternary(a.y, b.y, c.y), apply_ternary(a.z, b.z, c.z), apply_ternary(a.w, b.w, c.w));
}
