"""Branches and loops. The host reads conditions and trip counts; all other values stay on the GPU."""

import itertools
from collections.abc import Sequence

from onnx_wgsl.dtypes import BOOL, INT64, get_dtype
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.graph import Subgraph
from onnx_wgsl.kernels.concat import concatenate
from onnx_wgsl.ops.slicing import Pad
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, read_ints, read_scalar


def _read_single_value(name: str, value: Tensor) -> int:
    if value.size != 1:
        raise InvalidInput(f"the {name} must be one element, but has the shape {list(value.shape)}")
    return int(read_scalar(value))


def _check_arity(body: Subgraph, inputs: int, min_outputs: int) -> None:
    if len(body.graph.inputs) != inputs or len(body.graph.outputs) < min_outputs:
        raise InvalidInput(f"the body must take {inputs} inputs and give at least {min_outputs} outputs")


def _stack(parts: Sequence[Tensor]) -> Tensor:
    return concatenate(*(part[None] for part in parts), axis=0)


def _stack_scan_outputs(body: Subgraph, first: int, rows: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Stacks the body's outputs from index `first` on. With no iteration, uses their declared types."""
    if rows:
        return [_stack(parts) for parts in zip(*rows)]
    results = []
    for output in body.graph.proto.output[first:]:
        declared = output.type.tensor_type
        if not declared.elem_type:
            raise Unsupported(f"the body never runs, and does not declare the type of {output.name!r}")
        dimensions = [dimension.dim_value for dimension in declared.shape.dim]
        results.append(Tensor.empty([0, *dimensions], get_dtype(declared.elem_type)))
    return results


@operator()
def If(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    return then_branch() if _read_single_value("condition", condition) else else_branch()


@operator()
def Loop(
    trips: Tensor | None = None, condition: Tensor | None = None, *initial: Tensor, body: Subgraph
) -> list[Tensor]:
    _check_arity(body, 2 + len(initial), 1 + len(initial))
    counted = trips is not None and condition is None  # the body's condition is then ignored
    keep_going, state, rows = condition or Tensor.from_host(True, BOOL), list(initial), []
    for iteration in itertools.count() if trips is None else range(_read_single_value("trip count", trips)):
        if not (counted or _read_single_value("condition", keep_going)):
            break
        keep_going, *results = body(Tensor.from_host(iteration, INT64), keep_going, *state)
        state = results[: len(initial)]
        rows.append(results[len(initial) :])
    return state + _stack_scan_outputs(body, 1 + len(initial), rows)


def _apply_directions(sequences: Sequence[Tensor], directions: Sequence[int]) -> list[Tensor]:
    return [x[::-1] if backward else x for x, backward in itertools.zip_longest(sequences, directions)]


@operator(since=9)
def Scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    carried = len(inputs) - num_scan_inputs
    _check_arity(body, len(inputs), carried)
    state, rows = list(inputs[:carried]), []
    scanned = [
        x.move_axis(axis, 0) for x, axis in zip(inputs[carried:], scan_input_axes or itertools.repeat(0))
    ]
    if len({x.shape[0] for x in scanned}) != 1:
        raise InvalidInput(f"the scanned axes must be equally long, but are {[x.shape[0] for x in scanned]}")
    scanned = _apply_directions(scanned, scan_input_directions)
    for step in range(scanned[0].shape[0]):
        results = body(*state, *(x[step] for x in scanned))
        state = results[:carried]
        rows.append(results[carried:])
    stacked = _apply_directions(_stack_scan_outputs(body, carried, rows), scan_output_directions)
    return state + [x.move_axis(0, axis) for x, axis in zip(stacked, scan_output_axes or itertools.repeat(0))]


@operator("Scan")
def Scan_8(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Tensor]:
    """Opset 8: each input has a batch axis, and each sequence its own length."""
    carried, (batch, longest) = len(inputs) - num_scan_inputs, inputs[-1].shape[:2]
    if not batch:
        raise Unsupported("an empty batch is not implemented")
    rows = []
    for sample, length in enumerate([longest] * batch if lengths is None else read_ints(lengths)):
        own = [x[sample] if i < carried else x[sample, :length] for i, x in enumerate(inputs)]
        results = Scan(*own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        rows.append(results[:carried] + [Pad(x, [0, longest - length], axes=[0]) for x in results[carried:]])
    return [_stack(parts) for parts in zip(*rows)]
