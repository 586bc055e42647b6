"""Prints docs/operators.md from the operator registry."""

from conformance.core.dtypes import FLOATS, GENERATED_DTYPES, INTEGERS, DType, get_dtype_name
from conformance.operators.registry import Operator, get_operators
from onnx_wgsl import registry as executor

_HEADER = """\
# Operators

<!-- Written by `make docs`. Do not edit. -->

The executor runs these {count} operators, and the tester has a generator, a reference and an error bound for each.
`conformance ops --target T` measures which of them another target runs on its GPU.

- **Opsets** are those at which a version of the operator starts. Every later opset works too.
- **Types** are those that are generated for the main input. "floats" is float32 and float16, and "integers" is
  the signed and unsigned types of 8 to 64 bits.
- **Runs as** "function body" means that the executor expands the operator's ONNX function.

| Operator | Domain | Opsets | Types | Runs as |
|---|---|---|---|---|"""


def _format_dtypes(dtypes: set[DType]) -> str:
    group_names = []
    for group_name, group in (("floats", FLOATS), ("integers", INTEGERS)):
        if dtypes.issuperset(group):
            group_names.append(group_name)
            dtypes = dtypes.difference(group)
    return ", ".join(
        [
            *group_names,
            *(get_dtype_name(t) for t in GENERATED_DTYPES if t in dtypes),
            *sorted(map(get_dtype_name, dtypes - {*GENERATED_DTYPES})),
        ]
    )


def _format_row(entry: Operator) -> str:
    opsets = sorted(entry.opsets)
    dtypes = _format_dtypes({dtype for opset in opsets for dtype in entry.get_dtypes(opset)})
    runs_as = (
        "kernel" if executor.find_implementation(entry.domain, entry.name, opsets[-1]) else "function body"
    )
    return f"| {entry.name} | {entry.domain} | {', '.join(map(str, opsets))} | {dtypes} | {runs_as} |"


def format_page() -> str:
    entries = sorted(get_operators().values(), key=lambda entry: (entry.domain, entry.name))
    return "\n".join([_HEADER.format(count=len(entries)), *map(_format_row, entries)])


if __name__ == "__main__":
    print(format_page())
