"""Plans the runs of one session: two input shapes and a repeat; for a decoder, a long prompt and its steps."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from conformance.core.dtypes import Array, is_float
from conformance.models.graph import Declaration, Model
from conformance.models.inputs import UserInputs
from conformance.models.preprocessing import read_sliding_window
from conformance.models.synthetic_inputs import Axis, InputGenerator, Sizes, classify_axis, is_cache
from conformance.models.tensors import Origin, Tensor, store_tensor

DECODE_STEP_COUNT = 3
MAX_PROMPT_LENGTH = 4200
_PROMPT_LENGTHS = (70, 35, 17)  # past tiles of 64, 32 and 16; the CPU must accept one
_WINDOW_MARGIN = 9
_HEAD_SIZES = (64, 128, 256, 96, 80, 32, 16, 8)
_WINDOW_ATTRIBUTES = ("local_window_size", "left_window_size")
_CACHE_AFFIXES = re.compile(r"(past|present)(_key_values?)?|^new_|_(in|out)$|[\W_]")
_TOKEN_INPUT = re.compile(r"(input_ids|inputs?_embeds|tokens)$")
_PER_STEP_INPUT = re.compile(r"^(?!encoder).*(mask|position|use_cache|seq.*len|type_id)")


@dataclass(frozen=True)
class Run:
    """One call of a session."""

    label: str
    feeds: Mapping[str, Tensor]  # by input name
    feedback: Mapping[
        str, tuple[int, str]
    ]  # by input name: an earlier run's index, and the name of its output
    descriptions: Mapping[str, str]  # of the synthetic feeds
    sizes: Sizes
    has_node_sample: bool  # whether a sample of its nodes is checked even if its outputs are right


@dataclass(frozen=True)
class RunRequest:
    """A run whose synthetic inputs are not generated yet."""

    label: str
    sizes: Sizes
    arrays: Mapping[str, Array] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    feedback: Mapping[str, tuple[int, str]] = field(default_factory=dict)
    has_node_sample: bool = False


class RunPlanner:
    def __init__(self, model: Model, user_inputs: UserInputs, seed: int, config_path: Path) -> None:
        """`config_path` is the user's model file, beside which config.json may be."""
        self._model, self._user_inputs, self._seed = model, user_inputs, seed
        self._inputs = {
            declaration.name: declaration
            for key, declaration in model.inputs.items()
            if key not in model.weights or declaration.name in user_inputs.arrays
        }
        outputs = {_CACHE_AFFIXES.sub("", name.lower()): name for name in model.output_keys}
        caches = {
            name: _CACHE_AFFIXES.sub("", name.lower()) for name, d in self._inputs.items() if is_cache(d)
        }
        self._cache_outputs = {name: outputs[stem] for name, stem in caches.items() if stem in outputs}
        windows = [
            each.node.attributes.get(name, 0) for each in model.nodes.values() for name in _WINDOW_ATTRIBUTES
        ]
        self.window = max([read_sliding_window(config_path), *windows])

    @property
    def is_decoder(self) -> bool:
        return bool(self._cache_outputs)

    def iter_alternatives(self, runs: Sequence[Run]) -> Iterator[list[RunRequest]]:
        """For each run, the requests to try in order. The caller appends the run that the CPU accepts to `runs`."""
        arrays, dims = self._user_inputs.arrays, self._user_inputs.dims
        has_dynamic_head = any(
            Axis.HEAD in _get_dynamic_axes(each).values() for each in self._inputs.values()
        )
        head_sizes = _HEAD_SIZES if has_dynamic_head else _HEAD_SIZES[:1]
        yield [RunRequest("first shape", Sizes(head=size), arrays, dims, {}, True) for size in head_sizes]
        if self.is_decoder:
            yield from self._iter_decoder_alternatives(runs)
        elif self._inputs:
            yield self._request_second_shapes(runs[0])

    def _request_second_shapes(self, first: Run) -> list[RunRequest]:
        lengths = [self.window + _WINDOW_MARGIN] * (0 < self.window <= MAX_PROMPT_LENGTH - _WINDOW_MARGIN)
        lengths.append(35 if "attention_mask" in self._inputs else 13)
        batch = first.sizes.batch
        choices = [
            (2 * batch, lengths[0]),
            (2 * batch, None),
            *((batch, each) for each in lengths),
            (batch, None),
        ]
        requests = []
        for batch_size, length in choices:
            sizes = replace(first.sizes, batch=batch_size)
            sizes = replace(sizes, sequence=length, is_second_shape=True) if length else sizes
            arrays = {
                name: self._vary_array(array, self._inputs[name], batch_size != batch, bool(length))
                for name, array in self._user_inputs.arrays.items()
            }
            requests.append(RunRequest("second shape", sizes, arrays, self._user_inputs.dims))
        return requests

    def _vary_array(self, array: Array, declaration: Declaration, doubles_batch: bool, crops: bool) -> Array:
        """Derives another realistic input from one that the user supplied."""
        varied = array
        for axis, role in _get_dynamic_axes(declaration).items():
            if declaration.dimensions and declaration.dimensions[axis] in self._user_inputs.dims:
                continue
            if role == Axis.BATCH and doubles_batch:
                varied = np.concatenate([varied, varied], axis)
            elif crops and role in (Axis.SEQUENCE, Axis.TOTAL, Axis.SPATIAL, Axis.SAMPLE):
                varied = varied.take(range(varied.shape[axis] - varied.shape[axis] // 4), axis)
        return (
            np.roll(array, 1, -1) if varied is array and is_float(array.dtype) and array.size > 16 else varied
        )

    def _iter_decoder_alternatives(self, runs: Sequence[Run]) -> Iterator[list[RunRequest]]:
        first = runs[0]
        tokens = {
            name: x
            for name, x in self._user_inputs.arrays.items()
            if _TOKEN_INPUT.search(name) and x.ndim > 1
        }
        shared_arrays = {name: x.read() for name, x in first.feeds.items() if not self._is_per_step(name)}

        def request_run(label: str, length: int, past: int, offset: int = 0) -> RunRequest:
            indices = np.arange(offset, offset + length)
            arrays = shared_arrays | {name: x.take(indices, 1, mode="wrap") for name, x in tokens.items()}
            sizes = replace(first.sizes, sequence=length, past=past)
            return RunRequest(label, sizes, arrays, has_node_sample=not offset)

        window_length = min(self.window + _WINDOW_MARGIN, MAX_PROMPT_LENGTH)
        lengths = [window_length] * (window_length > _PROMPT_LENGTHS[0]) + list(_PROMPT_LENGTHS)
        has_dynamic_length = any(
            Axis.SEQUENCE in _get_dynamic_axes(declaration).values()
            for name, declaration in self._inputs.items()
            if self._is_per_step(name)
        )
        if lengths := [length for length in lengths if length > first.sizes.sequence + first.sizes.past]:
            yield [
                request_run(f"prompt of {length}", length, 0)
                if has_dynamic_length
                else request_run(f"past of {length}", first.sizes.sequence, length)
                for length in lengths
            ]
        prompt_index = len(runs) - 1
        for step in range(DECODE_STEP_COUNT):
            previous_index, previous = len(runs) - 1, runs[-1].sizes
            length = 1 if has_dynamic_length else previous.sequence
            request = request_run(f"step {step + 1}", length, previous.past + previous.sequence, step)
            # Only the prompt computes the cross-attention cache; a merged decoder's steps return a placeholder.
            feedback = {
                name: (prompt_index if re.search("encoder|cross", name) else previous_index, output)
                for name, output in self._cache_outputs.items()
            }
            yield [replace(request, feedback=feedback)]
            if len(runs) - 1 == previous_index:
                return

    def _is_per_step(self, name: str) -> bool:
        return name in self._cache_outputs or bool(_TOKEN_INPUT.search(name) or _PER_STEP_INPUT.search(name))

    def create_run(
        self, request: RunRequest, index: int, distributions: Mapping[str, int], directory: Path
    ) -> Run:
        """`distributions` selects the float distribution of each synthetic input."""
        symbol_sizes = dict(request.dims)
        for name, supplied in request.arrays.items():
            for symbol, size in zip(self._inputs[name].dimensions or (), supplied.shape):
                if symbol and isinstance(symbol, str):
                    symbol_sizes.setdefault(symbol, size)
        sizes = self._infer_sizes(request, symbol_sizes)
        generator = InputGenerator(self._model, sizes, symbol_sizes, (self._seed, index))
        feeds, descriptions = {}, {}
        for name, declaration in self._inputs.items():
            if name in request.feedback:
                continue
            if (array := request.arrays.get(name)) is None:
                has_feedback = name in self._cache_outputs
                array, descriptions[name] = generator.generate_input(
                    declaration, distributions.get(name, 0), has_feedback
                )
            feeds[name] = store_tensor(array, Origin.DATA, directory)
        return Run(request.label, feeds, request.feedback, descriptions, sizes, request.has_node_sample)

    def _infer_sizes(self, request: RunRequest, symbol_sizes: Mapping[str, int]) -> Sizes:
        """Overrides the requested sizes with those that declarations, supplied arrays and --dim fix."""
        fields = {Axis.BATCH: "batch", Axis.SEQUENCE: "sequence", Axis.PAST: "past"}
        fixed: dict[str, int] = {}
        for name, declaration in self._inputs.items():
            if self.is_decoder and (not self._is_per_step(name) or "encoder" in name):
                continue
            for axis, dimension in enumerate(declaration.dimensions or ()):
                role = classify_axis(declaration, axis)
                if isinstance(dimension, int):
                    size = dimension if _TOKEN_INPUT.search(name) and axis < 2 else None
                else:
                    size = (
                        request.arrays[name].shape[axis]
                        if name in request.arrays
                        else symbol_sizes.get(dimension)
                    )
                if size is not None and role in fields:
                    fixed.setdefault(fields[role], size)
        return replace(request.sizes, **fixed)  # type: ignore[arg-type]


def _get_dynamic_axes(declaration: Declaration) -> dict[int, Axis]:
    dimensions = enumerate(declaration.dimensions or ())
    return {axis: classify_axis(declaration, axis) for axis, each in dimensions if isinstance(each, str)}
