"""The noise of diffusion models and vocoders, and token sampling."""

from onnx import helper

from conformance.operators.registry import layer
from conformance.sampling.draw import Scale
from conformance.sampling.layers import HUGE_ELEMENT_COUNT, LayerBuilder
from conformance.sampling.values import make_bounded_ranges


def _draw_noise_shape(graph: LayerBuilder) -> list[int]:
    if graph.draw.scale == Scale.HUGE:
        return [1, HUGE_ELEMENT_COUNT // 64, 64]
    return graph.draw_activation_shape()


@layer("RandomNormal", "RandomUniform", huge="direct")
def build_noise(graph: LayerBuilder) -> None:
    shape = list(map(int, _draw_noise_shape(graph)))
    graph.add_operator(shape=shape, dtype=helper.np_dtype_to_tensor_dtype(graph.draw.dtype))


@layer("RandomNormalLike", "RandomUniformLike", "Bernoulli", huge="direct")
def build_noise_like(graph: LayerBuilder) -> None:
    graph.add_operator(graph.draw_input(_draw_noise_shape(graph), make_bounded_ranges(0, 1)))


@layer("Multinomial", huge="direct")
def build_token_sampling(graph: LayerBuilder) -> None:
    *_, row_count, vocabulary_size = _draw_noise_shape(graph)
    graph.add_operator(graph.draw_input([row_count, vocabulary_size], make_bounded_ranges(-200, 20)))
