"""Rewrites a linked kernel for buffers that are not one plain array, so that no kernel has to handle them.

A packed buffer holds 8-bit or 16-bit elements. A segmented buffer is larger than one binding, and takes several.
For such a binding `x`, each `x[i]` becomes a call of `load_x_element`, and each `x[i] = v;` of `store_x_element`.
Threads may store neighboring elements concurrently, so a store of less than a word changes its bits atomically.
"""

import re
from itertools import batched
from typing import NamedTuple

from onnx_wgsl.dtypes import DType
from onnx_wgsl.errors import Unsupported

_SEGMENT_SLOT_STEP = 16  # above the slots that kernels declare
_ASSIGNMENT = re.compile(r"\s*=(?!=)([^;]*);")
_VECTOR = re.compile(r"vec([24])<\w+>")


class BufferFormat(NamedTuple):
    slot: int
    packed: DType | None
    segment_count: int

    @property
    def helpers(self) -> list[str]:
        """The functions in lib/packed.wgsl that the accessors may call."""
        return [] if self.packed is None else [f"unpack_{self.packed.name}", f"pack_{self.packed.name}"]


def get_segment_slot(slot: int, segment: int) -> int:
    return slot + segment * _SEGMENT_SLOT_STEP


def add_accessors(source: str, buffer_format: BufferFormat, segment_bytes: int) -> str:
    slot, packed, segment_count = buffer_format
    declaration = re.search(
        rf"@group\(0\)\s*@binding\({slot}\)\s*(var\s*<[^>]*>)\s*(\w+)\s*:\s*array<([^;]*)>\s*;", source
    )
    assert declaration is not None
    qualifier, name, element_type = declaration.groups()
    is_writable, component_count = "read_write" in qualifier, _count_words(source, name, element_type)
    element_bytes = component_count * (4 if packed is None else packed.itemsize)
    # The array's unit holds one element, or several that are each smaller than a word.
    unit_bytes = max(element_bytes, 4)
    unit_type = element_type if packed is None else "u32" if unit_bytes == 4 else "vec2<u32>"
    is_atomic, segment_length = is_writable and element_bytes < 4, segment_bytes // unit_bytes

    def emit_access(statement: str) -> str:
        """Runs `statement` with {0} as the unit that holds element `index`."""
        position = f"let position = index / {unit_bytes // element_bytes}u;"
        if segment_count == 1:
            return f"{position} {statement.format(f'{name}_segment_0[position]')}"
        cases = (
            f"{f'case {n}u' if n else 'default'}: {{ {statement.format(f'{name}_segment_{n}[offset]')} }}"
            for n in range(segment_count)
        )
        offset = f"let offset = position % {segment_length}u;"
        return f"{position} {offset} switch position / {segment_length}u {{ {' '.join(cases)} }}"

    load, store = f"return load_{name}_unit(index);", emit_access("{0} = value;")
    if packed is not None:
        load = f"let words = load_{name}_unit(index); return {_emit_unpack(packed, component_count, element_type)};"
        store = f"let words = {_emit_pack(packed, component_count)}; " + emit_access(
            f"atomicAnd(&{{0}}, ~({(1 << 8 * element_bytes) - 1}u << (index * {8 * element_bytes}u % 32u)));"
            " atomicOr(&{0}, words);"
            if is_atomic
            else "{0} = words;"
        )
    lines = [
        f"@group(0) @binding({get_segment_slot(slot, n)}) {qualifier} {name}_segment_{n}:"
        f" array<{'atomic<u32>' if is_atomic else unit_type}>;"
        for n in range(segment_count)
    ]
    load_unit = emit_access("return atomicLoad(&{0});" if is_atomic else "return {0};")
    lines.append(f"fn load_{name}_unit(index: u32) -> {unit_type} {{ {load_unit} }}")
    lines.append(f"fn load_{name}_element(index: u32) -> {element_type} {{ {load} }}")
    if is_writable:
        lines.append(f"fn store_{name}_element(index: u32, value: {element_type}) {{ {store} }}")
    return "\n".join([_rewrite_accesses(source.replace(declaration[0], ""), name), *lines])


def _emit_unpack(packed: DType, component_count: int, element_type: str) -> str:
    """Returns an expression for element `index`, from `words`."""
    per_word = 4 // packed.itemsize
    components = ", ".join(
        f"unpack_{packed.name}({f'words[{n // per_word}]' if component_count > per_word else 'words'},"
        f" index * {component_count}u + {n}u)"
        for n in range(component_count)
    )
    return f"bitcast<{element_type}>({f'vec{component_count}' * (component_count > 1)}({components}))"


def _emit_pack(packed: DType, component_count: int) -> str:
    """Returns an expression for the words that hold `value` at the position of element `index`, and zeros."""
    per_word = 4 // packed.itemsize
    fields = [
        f"pack_{packed.name}(bitcast<u32>({f'value[{n}]' if component_count > 1 else 'value'}),"
        f" index * {component_count}u + {n}u)"
        for n in range(component_count)
    ]
    words = [" | ".join(word) for word in batched(fields, per_word)]
    return words[0] if len(words) == 1 else f"vec2({', '.join(words)})"


def _count_words(source: str, name: str, element_type: str) -> int:
    while alias := re.search(rf"\balias\s+{re.escape(element_type)}\s*=\s*([^;]+);", source):
        element_type = alias[1].strip()
    if vector := _VECTOR.fullmatch(element_type):
        return int(vector[1])
    if element_type not in ("f32", "i32", "u32"):
        raise Unsupported(f"{name}, an array of {element_type}, is past maxStorageBufferBindingSize")
    return 1


def _rewrite_accesses(source: str, name: str) -> str:
    """Works from the end of `source`, so that nested accesses are rewritten first."""
    for access in reversed(list(re.finditer(rf"(?<![\w.]){name}\s*\[", source))):
        end, depth = access.end(), 1
        while depth:
            depth += {"[": 1, "]": -1}.get(source[end], 0)
            end += 1
        index = f"u32({source[access.end() : end - 1]})"
        if assignment := _ASSIGNMENT.match(source, end):
            call, end = f"store_{name}_element({index}, {assignment[1]});", assignment.end()
        else:
            call = f"load_{name}_element({index})"
        source = source[: access.start()] + call + source[end:]
    return source
