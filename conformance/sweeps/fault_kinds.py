"""The kinds of fault that a case can expose."""

from conformance.core.case import Case
from conformance.core.dtypes import BOOL, FLOAT16, INT4, INT8, INT64, UINT4, UINT8, UINT64

_PACKED_DTYPES = frozenset({BOOL, INT8, UINT8, INT4, UINT4})
_STORAGE_SLOTS = 8
_DISPATCH_LIMIT = 65_535 * 64
_MIN_TILE_SIZE = 15


def get_fault_kinds(case: Case, *, is_mutation: bool) -> tuple[str, ...]:
    tensors = list(case.inputs.values())
    data = [x for x in tensors if x.dtype != INT64] or tensors[:1]
    indices = [x for x in tensors[1:] if x.dtype == INT64 and x.size]
    is_graph = len(case.nodes) > 1
    kinds = {
        "attributes": any(node.attributes for node in case.nodes),
        "empty tensors": any(x.size == 0 for x in data),
        "rank": any(x.ndim == 0 or x.ndim > 4 for x in data[:1]),
        "index arithmetic": bool(indices),
        "device limits": len(tensors) >= _STORAGE_SLOTS or any(x.size > _DISPATCH_LIMIT for x in data),
        "tile sizes": any(max(x.shape, default=0) >= _MIN_TILE_SIZE for x in data),
        "vec4 tails": any(x.ndim and x.shape[-1] % 4 for x in data),
        "packed 8-bit and bool": any(x.dtype in _PACKED_DTYPES and x.size % 4 for x in data),
        "broadcasting": len(data) > 1 and _is_broadcast(data[0].shape, data[1].shape),
        "special values": any(
            tensor_spec.high > 99 or tensor_spec.high < 0 for tensor_spec in case.tensor_specs.values()
        ),
        "float16": any(x.dtype == FLOAT16 for x in data),
        "stale shader cache": is_mutation or bool(case.history),
        "reused buffers": is_graph,
        "int64": any(x.dtype in (INT64, UINT64) for x in data),
        "layout and fusion": case.optimize and (is_graph or bool(case.constants)),
        "races": case.repeats > 1,
    }
    return tuple(kind for kind, is_exercised in kinds.items() if is_exercised)


def _is_broadcast(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return a != b and all(x == y or 1 in (x, y) for x, y in zip(reversed(a), reversed(b)))
