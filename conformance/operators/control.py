"""Branches and loops."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from onnx import GraphProto, helper

from conformance.core.dtypes import BOOL, GENERATED_DTYPES, INT64, Array
from conformance.operators.registry import NodeInvocation, operator
from conformance.operators.shaping import to_integers
from conformance.rounding import Approx
from conformance.rounding.functions import combine, concatenate
from conformance.sampling.bodies import Body
from conformance.sampling.draw import Call, Draw, Scale, as_int64
from conformance.sampling.values import SMALL_RANGES

type RunGraph = Callable[..., list[Approx]]


def _draw_shape(draw: Draw, min_rank: int = 0) -> list[int]:
    """Grows only at `Scale.TILED`: a body runs several times, and its operators have their own large cases."""
    return draw.shape(min_rank, 4, grow=draw.scale == Scale.TILED, label="shape")


def draw_if(draw: Draw) -> Call:
    captures: dict[str, Array] = {}
    count, shape, branches = draw.integer(1, 3, label="count"), _draw_shape(draw), {}
    for branch in ("then", "else"):
        body = Body(draw, branch, captures)
        if draw.opset >= 11 and shape and draw.boolean(0.3, label="branch_shapes_differ"):
            shape = [*shape[:-1], shape[-1] + 1]
        values = [body.capture(draw.tensor(shape, values=SMALL_RANGES, label="captured"))]
        for _ in range(count):
            values.append(body.draw_step(values[-1], values[:-1]))
        branches[f"{branch}_branch"] = body.make_graph(values[1:])
    return Call(
        [np.full(draw.choice((), (1,), label="condition.shape"), not draw.boolean(label="is_else"))],
        branches,
        count,
        captures=captures,
    )


@operator(draw_if, types=GENERATED_DTYPES)
def If(
    condition: Approx, *, then_branch: GraphProto, else_branch: GraphProto, run_graph: RunGraph
) -> list[Approx]:
    results = run_graph(then_branch if condition.value.item() else else_branch)
    return [x.mask_undefined(condition.error.reshape(()) != 0) for x in results]


def _stack_scan_outputs(
    body: GraphProto, first_output: int, rows: Sequence[Sequence[Approx]]
) -> list[Approx]:
    """If `rows` is empty, the shapes and types are those that `body` declares from `first_output` on."""
    if rows:
        return [combine(np.stack, parts) for parts in zip(*rows)]
    return [
        Approx.exact(
            np.zeros([0, *(dimension.dim_value for dimension in declared.shape.dim)]),
            helper.tensor_dtype_to_np_dtype(declared.elem_type),
        )
        for declared in (output.type.tensor_type for output in body.output[first_output:])
    ]


def draw_loop(draw: Draw) -> Call:
    shape, body = _draw_shape(draw), Body(draw, "body", {})
    iteration, keep_going = body.add_input(INT64, []), body.add_input(BOOL, [])
    initial = [
        draw.tensor(shape, values=SMALL_RANGES, label="initial")
        for _ in range(draw.choice(1, 2, weights=(2, 1), label="state_count"))
    ]
    carried = [body.add_input(draw.dtype, shape) for _ in initial]
    state = [body.draw_step(x, carried) for x in carried]
    scanned = [
        body.draw_step(state[0], carried) for _ in range(draw.integer(0, 2, label="scan_output_count"))
    ]
    if draw.boolean(0.3, label="scans_iteration"):
        scanned.append(body.add_node("Identity", [iteration], iteration))
    if shape and draw.boolean(0.25, label="state_grows"):  # a loop-carried value that grows, like a KV cache
        initial.append(
            draw.tensor(
                [draw.integer(0, 2, label="past_length"), *shape[1:]], values=SMALL_RANGES, label="past"
            )
        )
        past = body.add_input(draw.dtype, [None, *shape[1:]])
        state.append(body.add_node("Concat", [past, state[0]], past, axis=0))
    loop_form = draw.choice("for", "both", "while", label="loop_form")
    trip_count = None if loop_form == "while" else as_int64(draw.choice(1, 2, 3, 0, 6, label="trip_count"))
    # Runtimes evaluate the body's condition even in a `for` loop, so it stays true in that form.
    if (
        loop_form == "for"
        or (loop_form == "both" and draw.boolean(0.3, label="ignores_condition"))
        or draw.opset < 9
    ):
        trip_count = as_int64(2) if trip_count is None else trip_count
        keep_going = body.add_node("Identity", [keep_going], keep_going)
    else:
        keep_going = body.add_node(
            "Less",
            [iteration, body.add_operand(as_int64(draw.integer(0, 4, label="iteration_limit")))],
            keep_going,
        )
    condition = None if loop_form == "for" else np.array(not draw.boolean(0.1, label="starts_false"))
    graph = body.make_graph([keep_going, *state, *scanned])
    return Call(
        [trip_count, condition, *initial], {"body": graph}, len(state + scanned), captures=body.captures
    )


@operator(draw_loop, types=GENERATED_DTYPES)
def Loop(
    trip_count: Approx | None = None,
    condition: Approx | None = None,
    *initial: Approx,
    body: GraphProto,
    run_graph: RunGraph,
) -> list[Approx]:
    keep_going, state, rows = condition or Approx.exact(True, BOOL), list(initial), []
    is_uncertain = trip_count is not None and trip_count.error.any()
    for iteration in itertools.count() if trip_count is None else range(trip_count.value.item()):
        if condition is not None or trip_count is None:
            is_uncertain |= keep_going.error.any()
            if not keep_going.value.item():
                break
        keep_going, *results = run_graph(body, Approx.exact(iteration, INT64), keep_going, *state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return [
        x.mask_undefined(np.asarray(is_uncertain))
        for x in state + _stack_scan_outputs(body, 1 + len(state), rows)
    ]


def draw_scan(draw: Draw) -> Call:
    shape, body, steps = (
        _draw_shape(draw),
        Body(draw, "body", {}),
        draw.choice(1, 2, 3, 5, 0, weights=(2, 4, 4, 2, 1), label="steps"),
    )
    carried = [
        body.add_input(draw.dtype, shape)
        for _ in range(draw.choice(1, 2, 0, weights=(4, 2, 1), label="state_count"))
    ]
    items = [body.add_input(draw.dtype, shape) for _ in range(draw.integer(1, 2, label="scan_input_count"))]
    state = [body.draw_step(x, items) for x in carried]
    scanned = [
        body.draw_step(draw.choice(*state, *items, label="scan_output_source"), items)
        for _ in range(draw.integer(int(not state), 2, label="scan_output_count"))
    ]
    attributes: dict[str, object] = {"body": body.make_graph(state + scanned), "num_scan_inputs": len(items)}

    def draw_per_value(values: Sequence[object], draw_value: Callable[[], int]) -> list[int] | None:
        return [draw_value() for _ in values] if values and draw.boolean(label="has_list_attribute") else None

    def draw_scan_axis() -> int:
        return draw.axis(len(shape) + 1, negative=draw.opset >= 11, label="scan_axis")

    directions = draw_per_value(items, lambda: draw.integer(0, 1, label="scan_input_direction"))
    if draw.opset < 9:
        batch, steps = draw.integer(1, 3, label="batch"), max(steps, 1)
        inputs = [
            draw.optional(
                as_int64(draw.integers(batch, 1, steps, label="sequence_lens")), label="has_sequence_lens"
            )
        ]
        shapes = [[batch, *shape]] * len(carried) + [[batch, steps, *shape]] * len(items)
        attributes["directions"] = directions
    else:
        axes, inputs = draw_per_value(items, draw_scan_axis), []
        shapes = [shape] * len(carried)
        shapes += [
            np.insert(as_int64(shape), scan_axis % (len(shape) + 1), steps).tolist()
            for scan_axis in axes or [0] * len(items)
        ]
        attributes |= {
            "scan_input_axes": axes,
            "scan_input_directions": directions,
            "scan_output_axes": draw_per_value(scanned, draw_scan_axis),
            "scan_output_directions": draw_per_value(
                scanned, lambda: draw.integer(0, 1, label="scan_output_direction")
            ),
        }
    inputs += [draw.tensor(input_shape, values=SMALL_RANGES, label="input") for input_shape in shapes]
    return Call(inputs, attributes, len(state + scanned), captures=body.captures)


def _apply_directions(sequences: Sequence[Approx], directions: Sequence[int] | None) -> list[Approx]:
    flags = directions or [0] * len(sequences)
    return [x[::-1] if backward else x for x, backward in zip(sequences, flags, strict=True)]


def _move_axis(x: Approx, source: int, destination: int) -> Approx:
    return x.rearrange(lambda array: np.moveaxis(array, source, destination))


def _run_scan(
    run_graph: RunGraph, body: GraphProto, state: list[Approx], sequences: Sequence[Approx]
) -> tuple[list[Approx], list[Approx]]:
    """Scans forward along axis 0."""
    rows, (steps,) = [], {x.shape[0] for x in sequences}
    for step in range(steps):
        results = run_graph(body, *state, *(x[step] for x in sequences))
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return state, _stack_scan_outputs(body, len(state), rows)


def _run_batched_scan(
    run_graph: RunGraph,
    body: GraphProto,
    lengths: Approx | None,
    state: list[Approx],
    sequences: list[Approx],
    directions: Sequence[int] | None,
) -> list[Approx]:
    """Scan-8. Its outputs are undefined past a sequence's length."""
    rows, (batch, max_length) = [], sequences[0].shape[:2]
    for sample, length in enumerate(to_integers(lengths or [max_length] * batch)):
        sample_sequences = _apply_directions([x[sample, :length] for x in sequences], directions)
        final, stacked = _run_scan(run_graph, body, [x[sample] for x in state], sample_sequences)
        padding = [Approx(np.zeros((max_length - length, *x.shape[1:])), np.nan, x.dtype) for x in stacked]
        rows.append(final + [concatenate(parts, 0) for parts in zip(stacked, padding)])
    return [combine(np.stack, parts) for parts in zip(*rows)]


def _find_empty_scan_fault(invocation: NodeInvocation) -> str | None:
    sequence, axes = invocation.inputs[-1], invocation.attributes.get("scan_input_axes", [])
    if sequence is None or sequence.size or invocation.opset < 9:
        return None
    if sequence.shape[0] == 0 or any([*axes, *invocation.attributes.get("scan_output_axes", [])]):
        return "ONNX Runtime's CPU kernel rejects an empty sequence, and crashes transposing an empty tensor"
    return None


@operator(draw_scan, types=GENERATED_DTYPES, cpu_fault=_find_empty_scan_fault)
def Scan(
    *inputs: Approx,
    body: GraphProto,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
    opset: int,
    run_graph: RunGraph,
) -> list[Approx]:
    state, sequences = list(inputs[:-num_scan_inputs]), list(inputs[-num_scan_inputs:])
    if opset < 9:
        return _run_batched_scan(run_graph, body, state[0], state[1:], sequences, directions)
    sequences = [_move_axis(x, axis, 0) for x, axis in zip(sequences, scan_input_axes or itertools.repeat(0))]
    state, stacked = _run_scan(run_graph, body, state, _apply_directions(sequences, scan_input_directions))
    stacked = _apply_directions(stacked, scan_output_directions)
    return state + [
        _move_axis(x, 0, axis) for x, axis in zip(stacked, scan_output_axes or itertools.repeat(0))
    ]
