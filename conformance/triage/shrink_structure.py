"""Shrinks any case by editing it. The references reject the candidates that are not valid."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.casefile.validity import get_read_names, validate_case
from conformance.core.case import Case, Node, trim_omitted
from conformance.core.dtypes import INT32, INT64, Array, is_float
from conformance.core.tensor_specs import TensorSpec
from conformance.operators import interpreter
from conformance.operators.registry import get_operators
from conformance.reports.model import InputClass
from conformance.reports.ranking import LARGE_MAGNITUDE, classify_inputs
from conformance.triage.trials import ShrinkTrials

type Edit = Callable[[Case], Iterator[Case]]

MAX_PARAMETER_SIZE = 16  # an integer tensor up to this size may hold dimensions
_REDUCED_MAGNITUDE = 4


def shrink_structure(
    case: Case,
    trials: ShrinkTrials,
    edits: Sequence[Edit] | None = None,
    embed: Callable[[Case], Case] = lambda case: case,
) -> Case:
    """An edit invalidates expected outputs, so a case that fails only against them is returned unchanged.

    `embed` builds the case to execute from a candidate, for a candidate that is part of a history.
    """
    if case.expected:
        if not trials.fails(embed(without_expected := replace(case, expected={}))):
            return case
        case = without_expected
    previous = None
    while previous is not case and not trials.is_exhausted:
        previous = case
        for edit in edits or ALL_EDITS:
            while smaller := next((c for c in edit(case) if _still_fails(c, trials, embed)), None):
                case = smaller
    return case


def _still_fails(case: Case, trials: ShrinkTrials, embed: Callable[[Case], Case]) -> bool:
    return not trials.is_exhausted and not validate_case(case) and trials.fails(embed(case), strict=True)


def reset_settings(case: Case) -> Iterator[Case]:
    defaults: dict[str, Any] = {
        "repeats": 1,
        "optimize": False,
        "declared": "static",
        "constants": frozenset(),
        "declared_outputs": {},
        "history": (),
    }
    yield from (
        replace(case, **{name: value}) for name, value in defaults.items() if getattr(case, name) != value
    )


def use_default_opset(case: Case) -> Iterator[Case]:
    entry = get_operators().get(case.operator)
    if entry is not None and case.opsets.get(entry.domain) != entry.opsets[0]:
        yield replace(case, opsets={**case.opsets, entry.domain: entry.opsets[0]})


def remove_nodes(case: Case) -> Iterator[Case]:
    """Yields each node alone, then the graph without one node. Outputs of removed nodes become inputs."""
    if len(case.nodes) == 1:
        return
    try:
        values = interpreter.compute_all_tensors(case)
    except Exception:
        return
    single_nodes = [extract_subgraph(case, [node], values) for node in case.nodes]
    yield from single_nodes
    # In a graph, the runtime may not know the shape of another node's output.
    yield from (
        replace(single, declared="none") for single in single_nodes if single.inputs.keys() - case.inputs
    )
    if len(case.nodes) > 2:
        yield from (
            extract_subgraph(case, [n for n in case.nodes if n is not node], values) for node in case.nodes
        )


def extract_subgraph(case: Case, nodes: Sequence[Node], values: Mapping[str, Array]) -> Case:
    produced = [name for node in nodes for name in node.outputs if name]
    consumed = dict.fromkeys(name for node in nodes for name in (*node.inputs, *sorted(get_read_names(node))))
    outputs = tuple(name for name in produced if name in case.outputs or name not in consumed)
    inputs = {name: values[name] for name in consumed if name in values and name not in produced}
    declared_outputs = {name: each for name, each in case.declared_outputs.items() if name in outputs}
    subgraph = replace(case, nodes=tuple(nodes), outputs=outputs, declared_outputs=declared_outputs)
    if case.name in {node.op for node in case.nodes} - {node.op for node in nodes}:  # the generator's name
        subgraph = replace(subgraph, name=subgraph.operator)
    return replace_inputs(subgraph, inputs)


def replace_inputs(case: Case, inputs: Mapping[str, Array]) -> Case:
    tensor_specs = {
        name: tensor_spec
        for name, tensor_spec in case.tensor_specs.items()
        if inputs.get(name) is case.inputs[name]
    }
    declared = case.declared
    if not isinstance(declared, str):  # its symbols and sizes may not fit `inputs`
        shapes = {name: tuple(shape) for name, shape in declared.items() if shape is not None}
        is_static = all(shapes.get(name) == x.shape for name, x in case.feeds.items())
        declared = "static" if is_static else "rankOnly"
    return replace(
        case,
        inputs=inputs,
        tensor_specs=tensor_specs,
        constants=case.constants & set(inputs),
        declared=declared,
    )


def replace_node(case: Case, old: Node, new: Node) -> Case:
    return extract_subgraph(case, [new if node is old else node for node in case.nodes], case.inputs)


def remove_arguments(case: Case) -> Iterator[Case]:
    for node in case.nodes:
        for name in node.attributes:
            attributes = {key: value for key, value in node.attributes.items() if key != name}
            yield replace_node(case, node, replace(node, attributes=attributes))
        count = len(node.inputs)
        has_one_dtype = len({case.inputs[name].dtype for name in node.inputs if name in case.inputs}) == 1
        cuts = [(count // 2, count), (0, count // 2)] if has_one_dtype and count > 3 else []
        cuts += [
            (index, index + 1)
            for index in reversed(range(count))
            if count > 1 and (has_one_dtype or index == count - 1)
        ]
        for start, stop in cuts:
            yield remove_inputs(case, node, start, stop)


def remove_inputs(case: Case, node: Node, start: int, stop: int) -> Case:
    """Also removes the empty names that then end the list, since they can trigger another bug."""
    inputs = trim_omitted(node.inputs[:start] + node.inputs[stop:])
    return replace_node(case, node, replace(node, inputs=tuple(inputs)))


def shrink_dimensions(case: Case) -> Iterator[Case]:
    """Equal dimensions are probably coupled, so they shrink together before they shrink individually."""
    axes = [
        (name, axis, size) for name, x in case.inputs.items() for axis, size in enumerate(x.shape) if size > 1
    ]
    for size in sorted({size for _, _, size in axes}, reverse=True):
        tied = [(name, axis) for name, axis, length in axes if length == size]
        groups = [tied, *([member] for member in tied if 1 < len(tied) <= 6)]
        groups += [[(n, a) for n, a in tied if a == axis] for axis in {axis for _, axis in tied}]
        for new_size in sorted(
            {1, 2, 4, size // 8, size // 2, size * 7 // 8, size - 1} & set(range(1, size))
        ):
            for group in groups:
                cut = resize_axes(case, group, new_size)
                yield cut
                if group is tied:
                    yield _update_dependents(cut, size, new_size)
            if new_size > 1 or len(tied) > 1:
                yield resize_axes(case, tied, new_size, from_end=True)
    yield from _halve_multiples(case, axes)


def _halve_multiples(case: Case, axes: Sequence[tuple[str, int, int]]) -> Iterator[Case]:
    """Halves dimensions that are multiples of each other."""
    for divisor in sorted({size for _, _, size in axes if size % 2 == 0}):
        halved = case
        for name, axis, size in axes:
            if size % divisor == 0:
                halved = resize_axes(halved, [(name, axis)], size // 2)
        yield halved
        yield _update_dependents(halved, divisor, divisor // 2)


def resize_axes(case: Case, axes: Sequence[tuple[str, int]], size: int, *, from_end: bool = False) -> Case:
    inputs, tensor_specs = dict(case.inputs), {}
    for name, axis in axes:
        start = inputs[name].shape[axis] - size if from_end else 0
        inputs[name] = inputs[name].take(range(start, start + size), axis, mode="wrap")
    for name in {name for name, _ in axes} & set(case.tensor_specs):
        if not from_end:
            tensor_specs[name] = case.tensor_specs[name]
            inputs[name] = tensor_specs[name].make_tensor(inputs[name].shape, inputs[name].dtype)
    cut = replace_inputs(case, {name: np.asarray(x, order="C") for name, x in inputs.items()})
    return replace(cut, tensor_specs={**cut.tensor_specs, **tensor_specs})


def substitute_size(x: Array, old: int, new: int) -> Array:
    """Updates a shape or indices for a dimension that changed from `old` to `new`. Returns any other `x` itself."""
    if x.dtype not in (INT32, INT64) or not x.size:
        return x
    if x.size <= MAX_PARAMETER_SIZE and (x == old).any():
        return np.where(x == old, new, x).astype(x.dtype)
    return np.asarray(x % new) if new <= np.abs(x).max() <= old else x


def _update_dependents(case: Case, old: int, new: int) -> Case:
    """Updates attributes, shape inputs and indices for a dimension that changed from `old` to `new`."""

    def substitute_attribute(value: Any) -> Any:
        if isinstance(value, list):
            return [substitute_attribute(item) for item in value]
        return new if type(value) is int and value == old else value

    nodes = [
        replace(n, attributes={k: substitute_attribute(v) for k, v in n.attributes.items()})
        for n in case.nodes
    ]
    return replace_inputs(
        replace(case, nodes=tuple(nodes)),
        {name: substitute_size(x, old, new) for name, x in case.inputs.items()},
    )


def shrink_parameters(case: Case) -> Iterator[Case]:
    """A large start, pad or index prevents the dimension that it refers to from shrinking."""
    for name, tensor in case.inputs.items():
        if tensor.dtype == INT64 and tensor.size <= MAX_PARAMETER_SIZE:
            for index, value in enumerate(tensor.ravel().tolist()):
                for smaller in (1, 2, abs(value) // 2) if abs(value) > 4 else ():
                    changed = tensor.copy()
                    changed.flat[index] = smaller if value > 0 else -smaller
                    yield replace_inputs(case, {**case.inputs, name: changed})


def remove_leading_axis(case: Case) -> Iterator[Case]:
    rank = max((x.ndim for x in case.inputs.values()), default=0)
    max_rank_inputs = [name for name, x in case.inputs.items() if x.ndim == rank]
    has_one_dtype = (
        len({x.dtype for x in case.inputs.values()}) == 1
    )  # a list of dimensions or axes must keep rank 1
    if rank > (0 if has_one_dtype else 1) and all(
        case.inputs[name].shape[0] == 1 for name in max_rank_inputs
    ):
        inputs = {name: x[0, ...] if name in max_rank_inputs else x for name, x in case.inputs.items()}
        lower = replace_inputs(case, inputs)
        if any(node.attributes.get("axis", 0) > 0 for node in case.nodes):
            yield replace(lower, nodes=tuple(map(_decrement_axis, case.nodes)))
        yield lower


def _decrement_axis(node: Node) -> Node:
    axis = node.attributes.get("axis", 0)
    return replace(node, attributes={**node.attributes, "axis": axis - 1}) if axis > 0 else node


def slice_elementwise_inputs(case: Case) -> Iterator[Case]:
    """Halves the inputs of an elementwise node and keeps their values, of which only one may trigger the bug."""
    if len(case.nodes) == len(case.inputs) == 1 and not (case.nodes[0].attributes or case.declared_outputs):
        yield from (
            replace_inputs(case, {n: x.reshape(1)}) for n, x in case.inputs.items() if x.size == 1 < x.ndim
        )
    names = [name for name, x in case.inputs.items() if x.size > 1]
    shapes = {case.inputs[name].shape for name in names}
    if len(case.nodes) > 1 or len(shapes) != 1 or case.nodes[0].attributes or case.declared_outputs:
        return
    if not all(is_float(case.inputs[name].dtype) for name in names):
        return
    for axis, size in enumerate(shapes.pop()):
        for indices in np.array_split(np.arange(size), 2) if size > 1 else ():
            yield replace_inputs(
                case, {**case.inputs, **{n: case.inputs[n].take(indices, axis) for n in names}}
            )


def round_values(case: Case) -> Iterator[Case]:
    for name, tensor in case.inputs.items():
        if not (is_float(tensor.dtype) and 0 < tensor.size <= 64):
            continue
        ramp = TensorSpec("ramp", 1, 97).make_tensor(tensor.shape, tensor.dtype)
        as_float64 = tensor.astype(np.float64)
        for rounded in (ramp, *(np.asarray(as_float64.round(digits), tensor.dtype) for digits in (0, 2))):
            if np.array_equal(rounded, tensor, equal_nan=True):
                break
            yield replace_inputs(case, {**case.inputs, name: rounded})


def reduce_magnitudes(case: Case) -> Iterator[Case]:
    """Scales all large float inputs down. A reproducer that keeps them would rank lower, and merge more readily."""
    if classify_inputs(case) not in (InputClass.LARGE, InputClass.EXTREME):
        return
    inputs = dict(case.inputs)
    for name, tensor in case.inputs.items():
        if is_float(tensor.dtype):
            values = tensor.astype(np.float64)
            if LARGE_MAGNITUDE < (peak := np.abs(values).max(initial=0)) < np.inf:
                inputs[name] = np.asarray(values * (_REDUCED_MAGNITUDE / peak), tensor.dtype)
    if classify_inputs(scaled := replace_inputs(case, inputs)) == InputClass.ORDINARY:
        yield scaled


# Edits whose results the case's generator could also have produced.
DOMAIN_PRESERVING_EDITS: tuple[Edit, ...] = (
    remove_nodes,
    reset_settings,
    slice_elementwise_inputs,
    reduce_magnitudes,
    round_values,
)
ALL_EDITS = (
    remove_nodes,
    reset_settings,
    shrink_dimensions,
    slice_elementwise_inputs,
    shrink_parameters,
    remove_arguments,
    remove_leading_axis,
    use_default_opset,
    reduce_magnitudes,
    round_values,
)
