"""Builds a case from one of an operator's generators and a source of choices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from conformance.core.case import DEFAULT_OPSET, Case
from conformance.core.dtypes import FLOAT16, FLOAT32, INT32, INT64, DType, get_dtype_name
from conformance.generation.constraints import UNCONSTRAINED, Constraints
from conformance.generation.exports import vary_export
from conformance.generation.graphs import vary_graph
from conformance.generation.tiling import tile_case
from conformance.operators.registry import Layer, Operator
from conformance.sampling.choices import Choices, Chooser, Source
from conformance.sampling.draw import Draw, Scale
from conformance.sampling.layers import LayerBuilder

GENERATOR_KEY, SCALE_KEY = ("case.generator", 0), ("case.scale", 0)
OPSET_KEY, DTYPE_KEY = ("case.opset", 0), ("case.dtype", 0)

_LAYER_SHARE = 0.35  # of the cases whose generator is not scheduled
_SCALE_WEIGHTS = (0.85, 0.14, 0.0095, 0.0005)
_LAYER_SCALE_WEIGHTS = (0.82, 0.172, 0.008, 0.0001)
# Runtimes have most kernels for the floats, then for these integers. The other dtypes share a weight of 2.
_DTYPE_WEIGHTS = {FLOAT32: 10.0, FLOAT16: 3.5, INT32: 2.0, INT64: 1.5}
# The opsets of published models. Any other has a small weight, and so serves operators that are newer.
_EXPORT_OPSET_WEIGHTS = {
    17: 8.0,
    14: 3.0,
    18: 2.0,
    13: 2.0,
    11: 1.5,
    15: 1.0,
    16: 1.0,
    20: 1.0,
    21: 1.0,
    12: 0.5,
}
_OTHER_OPSET_WEIGHT = 0.05
# The standard opset of a model whose operator is in another domain. Old runtimes reject the default.
_STANDARD_OPSET_WEIGHTS = {DEFAULT_OPSET: 1.0, 17: 1.0}


@dataclass(frozen=True)
class GeneratedCase:
    case: Case
    choices: Choices
    scale: Scale
    tile: Case | None = None  # the small case that `case` repeats along its batch axis
    is_awaited: bool = False  # whether the next case depends on the results up to this one


@cache
def _get_opset_weights(entry: Operator, layer: Layer | None) -> dict[int, float]:
    """Returns every standard opset that suits the generator, the heaviest first. Some weights are 0."""
    if layer is not None:
        opsets = [opset for opset in entry.model_opsets if layer.min_opset <= opset <= layer.max_opset]
        other_weight = 0 if entry.domain else _OTHER_OPSET_WEIGHT
        weights = {
            opset: _EXPORT_OPSET_WEIGHTS.get(opset, other_weight / (opset - opsets[0] + 1))
            for opset in opsets
        }
    else:
        usual = _STANDARD_OPSET_WEIGHTS if entry.domain else _get_version_weights(entry)
        weights = dict.fromkeys((*usual, *entry.model_opsets), 0.0) | usual
    return dict(sorted(weights.items(), key=lambda item: -item[1]))


@cache
def _get_version_weights(entry: Operator) -> dict[int, float]:
    """The most widely supported version gets half of the weight. Versions that few runtimes support get less."""
    others = {opset: 1.0 if opset <= 21 else 0.6 for opset in entry.opsets[1:]}
    return {entry.opsets[0]: max(sum(others.values()), 1.5), **others}


@cache
def _get_dtype_weights(entry: Operator, layer: Layer | None, opset: int) -> dict[DType, float]:
    dtypes = entry.get_dtypes(opset)
    if layer is not None:
        dtypes = [dtype for dtype in layer.dtypes if dtype in dtypes] or dtypes
    rare_count = sum(dtype not in _DTYPE_WEIGHTS for dtype in dtypes)
    return {dtype: _DTYPE_WEIGHTS.get(dtype) or 2 / rare_count for dtype in dtypes}


@cache
def _get_generator_weights(entry: Operator) -> list[float]:
    total = sum(layer.weight for layer in entry.layers)
    return [1 - _LAYER_SHARE, *(_LAYER_SHARE * layer.weight / total for layer in entry.layers)]


def _choose_selected[T](draw: Draw, weights: dict[T, float], selected: Sequence[T], label: str) -> T:
    """Selection changes only the weights, so a recorded choice means the same without it."""
    values = [float(option in selected) for option in weights] if selected else list(weights.values())
    return draw.choice(*weights, weights=values, label=label)


def generate_case(
    entry: Operator,
    source: Source,
    overrides: Choices | None = None,
    origin: str = "",
    max_scale: Scale = Scale.HUGE,
    constraints: Constraints = UNCONSTRAINED,
) -> GeneratedCase:
    """Takes each choice from `overrides` if its key is there, else from `source`.

    The case is only likely to meet `constraints`, so the caller checks it.
    """
    chooser = Chooser(source, overrides)
    draw = Draw(chooser)
    layer = draw.choice(None, *entry.layers, weights=_get_generator_weights(entry), label=GENERATOR_KEY[0])
    scales = tuple(Scale)[: min(max_scale, Scale.HUGE if layer is None or layer.huge else Scale.LARGE) + 1]
    scale_weights = _SCALE_WEIGHTS if layer is None else _LAYER_SCALE_WEIGHTS
    draw.scale = draw.choice(*scales, weights=scale_weights[: len(scales)], label=SCALE_KEY[0])

    opset_weights = _get_opset_weights(entry, layer)
    selected_opsets = [opset for opset in constraints.opsets if opset in opset_weights]
    opsets = {"": _choose_selected(draw, opset_weights, selected_opsets, OPSET_KEY[0])}
    if entry.domain:
        opsets[entry.domain] = _choose_selected(draw, _get_version_weights(entry), (), "case.version")
    draw.opset = opsets[entry.domain]

    dtype_weights = _get_dtype_weights(entry, layer, draw.opset)
    selected_dtypes = [dtype for dtype in dtype_weights if get_dtype_name(dtype) in constraints.element_types]
    draw.dtype = _choose_selected(draw, dtype_weights, selected_dtypes, DTYPE_KEY[0])

    if layer is None:
        draw.allow_empty = draw.scale == Scale.SMALL and draw.boolean(0.15, label="case.allow_empty")
        case = vary_graph(_generate_node(entry, draw, opsets), draw)
        return GeneratedCase(replace(case, origin=origin), chooser.choices, draw.scale)
    graph = LayerBuilder(draw, opsets, entry.name, entry.domain)
    layer.build(graph)
    case = replace(vary_export(graph), origin=origin)
    if draw.scale == Scale.HUGE and layer.huge == "tiled":
        return GeneratedCase(tile_case(case), chooser.choices, draw.scale, tile=case)
    return GeneratedCase(case, chooser.choices, draw.scale)


def _generate_node(entry: Operator, draw: Draw, opsets: dict[str, int]) -> Case:
    call = entry.generate(draw)
    case = Case.single(
        entry.name,
        call.inputs[: max((i + 1 for i, x in enumerate(call.inputs) if x is not None), default=0)],
        {name: value for name, value in call.attributes.items() if value is not None},
        domain=entry.domain,
        outputs=call.outputs,
        constants=frozenset(f"input_{i}" for i in call.constants),
    )
    if call.nodes:
        case = replace(case, nodes=tuple(call.nodes), outputs=call.nodes[-1].outputs)
    inputs = {**case.inputs, **call.captures}
    return replace(case, inputs=inputs, opsets=opsets, tensor_specs=draw.get_tensor_specs(inputs))
