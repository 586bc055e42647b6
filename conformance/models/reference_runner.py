"""Computes the reference runs. The public functions run in the reference worker, which has no target."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from conformance.core.dtypes import DTYPE_NAMES, FLOAT16, is_float
from conformance.core.errors import UserError
from conformance.execution.executor import CaseExecutor
from conformance.models.distances import Distance, estimate_relative_error, get_max_distance, measure_distance
from conformance.models.graph import Model, ModelNode
from conformance.models.hazards import has_repeated_indices
from conformance.models.interpreter import SHAPE_OPERATORS, Interpreter, NodeResult, RejectedInputs
from conformance.models.reference import ExpectedTensor, ReferenceRun, SkippedRun
from conformance.models.rounding_noise import RoundingNoise, may_quantize_input
from conformance.models.runs import Run, RunPlanner, RunRequest
from conformance.models.steps import MAX_CHECKED_ITERATIONS, StepWriter, make_step
from conformance.models.synthetic_inputs import DISTRIBUTION_COUNT
from conformance.models.tensors import Origin, Tensor, store_tensor
from conformance.models.values import Perturbation, Value, make_value
from conformance.processes.phases import Phase

_MAX_UNSAMPLED_NODES = 64  # every node of a smaller model is checked
_MIN_MASK_MAGNITUDE = 65_000
_DISCONTINUOUS_OPERATORS = frozenset(
    {"Round", "Floor", "Ceil", "Sign", "Mod", "Hardmax", "DynamicQuantizeLSTM"}
)


class RunSequence:
    """Interprets the runs of one session. Each perturbation gets its own outputs as feedback."""

    def __init__(self, executor: CaseExecutor, model: Model, perturbations: Sequence[Perturbation]) -> None:
        self._executor, self._model, self._perturbations = executor, model, perturbations
        self.interpreter = Interpreter(model)
        self._outputs: dict[int, dict[str, Value]] = {}  # by run index and key

    def iter_results(self, runs: Sequence[Run], index: int) -> Iterator[NodeResult]:
        """Interprets `runs[index]`, after the runs that feed it."""
        model, run = self._model, runs[index]
        for earlier_index in sorted({each for each, _ in run.feedback.values()} - self._outputs.keys()):
            for _ in self.iter_results(runs, earlier_index):
                pass
        array_count = 1 + len(self._perturbations)
        inputs = {name: make_value(x.read(), Origin.DATA, array_count) for name, x in run.feeds.items()}
        for name, (earlier_index, output_name) in run.feedback.items():
            if value := self._outputs[earlier_index].get(model.output_keys[output_name]):
                inputs[name] = value
        inputs = {model.input_keys[name]: value for name, value in inputs.items()}
        for result in self.interpreter.run_model(inputs, self._perturbations):
            self._executor.on_phase(Phase.TESTER, 0)  # restarts the timeout
            yield result
        outputs = {key: self.interpreter.get_value(key) for key in model.graph.outputs}
        self._outputs[index] = {key: value for key, value in outputs.items() if value}

    def get_outputs(self, index: int) -> dict[str, Value]:
        return self._outputs[index]

    def compute_values(self, runs: Sequence[Run], index: int, keys: Collection[str]) -> dict[str, Value]:
        """Stops as soon as all of `keys` are computed."""
        values: dict[str, Value] = {}
        for result in self.iter_results(runs, index):
            values |= {key: value for key, value in result.outputs.items() if key in keys}
            if len(values) == len(keys):
                return values
        return {key: value for key, value in self._outputs[index].items() if key in keys} | values


def stream_reference_runs(
    executor: CaseExecutor, model: Model, planner: RunPlanner, directory: Path
) -> Iterator[ReferenceRun | SkippedRun | None]:
    """Yields None first, so that the caller can start the stream and then load the model on the target."""
    yield None
    builder = _ReferenceBuilder(executor, model, directory)
    for requests in planner.iter_alternatives(builder.runs):
        errors = []
        for request in requests:
            try:
                reference = builder.find_finite_run(planner, request)
            except UserError as error:
                errors.append(error)
                continue
            if builder.runs and reference.unchecked_reasons:
                errors.append(UserError(reference.unchecked_reasons[0]))
                continue
            builder.accept_run(reference)
            yield reference
            break
        else:
            if not builder.runs:
                raise errors[0]
            yield SkippedRun(requests[0].label, str(errors[0]))


def stream_sampled_runs(
    executor: CaseExecutor,
    model: Model,
    runs: Sequence[Run],
    unsampled_operators: Collection[str],
    directory: Path,
) -> Iterator[ReferenceRun]:
    """The steps and node samples of `runs`, which were planned for an equivalent model."""
    builder = _ReferenceBuilder(executor, model, directory, has_noise=False)
    builder.unsampled_operators = unsampled_operators
    for run in runs:
        reference = builder.compute_run(run) if run.has_node_sample else ReferenceRun(run)
        builder.accept_run(reference)
        yield reference


def compute_expected_tensors(
    executor: CaseExecutor,
    model: Model,
    runs: Sequence[Run],
    index: int,
    keys: Collection[str],
    noises: Sequence[RoundingNoise],
    directory: Path,
) -> dict[str, ExpectedTensor]:
    """Each noise floor is the maximum over `noises`."""
    values = RunSequence(executor, model, noises).compute_values(runs, index, keys)
    return {
        key: _make_expected(value, get_max_distance(_measure_noise(value, value.dtype == FLOAT16)), directory)
        for key, value in values.items()
    }


def compute_perturbed_tensors(
    executor: CaseExecutor,
    model: Model,
    runs: Sequence[Run],
    index: int,
    keys: Collection[str],
    perturbations: Sequence[Perturbation],
    directory: Path,
) -> list[dict[str, Tensor]]:
    """For each perturbation, those of the tensors `keys` that it leaves computable."""
    values = RunSequence(executor, model, perturbations).compute_values(runs, index, keys)
    return [
        {
            key: store_tensor(value.arrays[position], Origin.DATA, directory)
            for key, value in values.items()
            if value.arrays[position] is not None
        }
        for position in range(1, 1 + len(perturbations))
    ]


def _measure_noise(value: Value, has_float16_range: bool) -> list[Distance]:
    reference, *perturbed = value.arrays
    return [measure_distance(array, reference, value.dtype, has_float16_range) for array in perturbed]


def _make_expected(value: Value, noise_floor: Distance, directory: Path) -> ExpectedTensor:
    tensor = store_tensor(value.arrays[0], Origin.DATA, directory)
    return ExpectedTensor(tensor, value.dtype, value.dtype == FLOAT16, noise_floor)


class _NonFiniteResult(Exception):
    def __init__(self, input_names: Sequence[str], node_count: int) -> None:
        self.input_names, self.node_count = input_names, node_count  # the count measures progress


class _ReferenceBuilder:
    def __init__(self, executor: CaseExecutor, model: Model, directory: Path, has_noise: bool = True) -> None:
        self._model, self._directory, self._has_noise = model, directory, has_noise
        noises = [RoundingNoise(0)]
        if any(may_quantize_input(each.node) for each in model.nodes.values()):
            noises.append(RoundingNoise(0, has_int8_inputs=True))
        self._sequence = RunSequence(executor, model, noises * has_noise)
        self.runs: list[Run] = []
        self.unsampled_operators: Collection[str] = ()  # every node of these is checked
        self._distributions: dict[str, int] = {}  # by input name
        self._sampled_identities: set[bytes] = set()
        self._described_indices: set[int] = set()

    def accept_run(self, reference: ReferenceRun) -> None:
        self.runs.append(reference.run)
        self._sampled_identities.update(step.layer_identity for step in reference.sampled_steps)
        self._sampled_identities.update(step.identity for step in reference.sampled_steps)
        self._described_indices.update(step.index for step in reference.steps if step.outputs)

    def find_finite_run(self, planner: RunPlanner, request: RunRequest) -> ReferenceRun:
        """Redraws the synthetic inputs that lead to a NaN or an infinity. If no draw avoids it, takes the best."""
        distributions, best_node_count = self._distributions, -1
        for _ in range(DISTRIBUTION_COUNT if not self.runs else 1):
            run = planner.create_run(request, len(self.runs), distributions, self._directory)
            redrawable_names = [name for name in run.descriptions if is_float(run.feeds[name].dtype)]
            try:
                reference = self.compute_run(run, redrawable_names * (not self.runs))
            except _NonFiniteResult as result:
                if result.node_count > best_node_count:
                    self._distributions, best_node_count = distributions, result.node_count
                distributions = distributions | {
                    name: distributions.get(name, 0) + 1 for name in result.input_names
                }
            else:
                self._distributions = distributions
                return reference
        return self.compute_run(
            planner.create_run(request, len(self.runs), self._distributions, self._directory)
        )

    def compute_run(self, run: Run, redrawable_names: Sequence[str] = ()) -> ReferenceRun:
        """Raises `_NonFiniteResult` if one of `redrawable_names` leads to a value that is not finite."""
        start_time, index = time.monotonic(), len(self.runs)
        reference, writer = ReferenceRun(run), StepWriter(self._directory)
        identities, output_keys = set(self._sampled_identities), set(self._model.graph.outputs)
        first_non_finite: ModelNode | None = None
        try:
            for node_count, result in enumerate(self._sequence.iter_results([*self.runs, run], index)):
                if _creates_non_finite(result) or any(
                    value.overflows for key, value in result.outputs.items() if key in output_keys
                ):
                    first_non_finite = first_non_finite or result.node
                    if input_names := self._filter_reaching_inputs(redrawable_names, result.node):
                        raise _NonFiniteResult(input_names, node_count)
                if result.error:
                    reference.unchecked_reasons.append(_describe_missing_kernel(result))
                self._record_statistics(reference, result)
                self._record_step(reference, result, writer, identities)
        except RejectedInputs as rejection:
            raise self._describe_rejection(run, rejection) from None
        if self._has_noise:
            self._record_outputs(reference, self._sequence.get_outputs(index), first_non_finite)
        reference.seconds = time.monotonic() - start_time
        return reference

    def _record_statistics(self, reference: ReferenceRun, result: NodeResult) -> None:
        node, inputs = result.node, result.inputs.values()
        for key, value in result.outputs.items():
            if is_float(value.dtype):
                reference.magnitudes[key] = max(reference.magnitudes.get(key, 0), value.magnitude)
            if value.dtype == FLOAT16:
                reference.float16_keys.add(key)
                # This leaves out copies, and masks that inherit a large constant.
                is_narrowed = node.node.op == "Cast" and value.magnitude < _MIN_MASK_MAGNITUDE
                if is_narrowed or all(value.magnitude > 1.01 * each.magnitude for each in inputs):
                    reference.peak_keys.add(key)
            if value.origin == Origin.DATA and value.dtype in DTYPE_NAMES:
                reference.noise_floors[key] = estimate_relative_error(value.arrays[-1], value.arrays[0])
        if node.bodies or not result.outputs:
            return
        overflows = any(value.overflows for value in result.outputs.values())
        if (
            overflows
            and not any(value.overflows for value in inputs)
            and node.index not in reference.overflow_indices
        ):
            reference.overflow_indices.append(node.index)
        if has_repeated_indices(result) and node.index not in reference.repeated_scatter_indices:
            reference.repeated_scatter_indices.append(node.index)
        if not reference.is_discontinuous and node.node.op not in SHAPE_OPERATORS:
            is_discrete = not all(is_float(value.dtype) for value in result.outputs.values())
            reference.is_discontinuous = (is_discrete or node.node.op in _DISCONTINUOUS_OPERATORS) and any(
                is_float(value.dtype) and value.arrays[0] is not value.arrays[-1] for value in inputs
            )

    def _record_step(
        self, reference: ReferenceRun, result: NodeResult, writer: StepWriter, identities: set[bytes]
    ) -> None:
        overflows = result.node.index in reference.overflow_indices
        is_new = overflows or result.node.index not in self._described_indices
        if (reference.run.has_node_sample or is_new) and max(
            result.iterations, default=0
        ) < MAX_CHECKED_ITERATIONS:
            reference.steps.append(step := make_step(result, len(self.runs)))
            is_sampled = (
                len(self._model.nodes) > _MAX_UNSAMPLED_NODES and step.node.op not in self.unsampled_operators
            )
            identity = step.layer_identity if is_sampled and not overflows else step.identity
            if not step.skip_reason and identity not in identities:
                identities.add(identity)
                reference.sampled_steps.append(writer.add_content(step, result))

    def _record_outputs(
        self, reference: ReferenceRun, values: Mapping[str, Value], cause: ModelNode | None
    ) -> None:
        model, outputs = self._model, {}
        for name, key in model.output_keys.items():
            if (value := values.get(key)) is None:
                continue
            if value.dtype not in DTYPE_NAMES:
                reference.unchecked_reasons.append(
                    f"the output {name!r} is not a numeric tensor that a case can hold"
                )
                continue
            producer = model.producers.get(key)
            is_float16_cast = (
                producer and producer.node.op == "Cast" and producer.reads[0] in reference.float16_keys
            )
            has_float16_range = bool(is_float16_cast) or value.dtype == FLOAT16
            floors = _measure_noise(value, has_float16_range)
            expected = _make_expected(value, floors[0], self._directory)
            outputs[key] = replace(
                expected, has_float16_range=has_float16_range, int8_noise_floor=get_max_distance(floors)
            )
            if (value.overflows or not value.is_finite) and not _is_masked(value):
                source = f", from {cause.node.label} {cause.name!r} on" if cause else ""
                reference.unchecked_reasons.append(
                    f"the output {name!r} is not finite on the CPU{source}; "
                    "supply valid inputs with --inputs or --input"
                )
        reference.outputs = outputs

    def _filter_reaching_inputs(self, names: Collection[str], node: ModelNode) -> list[str]:
        model = self._model
        return [
            name
            for name in names
            if not model.find_dependents([model.input_keys[name]]).isdisjoint(node.reads)
        ]

    def _describe_rejection(self, run: Run, rejection: RejectedInputs) -> UserError:
        node = rejection.node
        names = self._filter_reaching_inputs(run.feeds, node)
        location = f"at {node.node.label} {node.name!r} ({' '.join(str(rejection).split())[:400]})"
        if synthetic := [f"{name!r} ({run.feeds[name]})" for name in names if name in run.descriptions]:
            advice = f"supply {', '.join(synthetic[:8])} with --inputs FILE.npz, or set sizes with --dim"
            return UserError(f"the CPU rejects the synthetic inputs {location}; {advice}")
        if names:
            return UserError(
                f"the CPU rejects the inputs {location}; check {', '.join(map(repr, names[:8]))}"
            )
        return UserError(f"the CPU rejects the model {location}")


def _creates_non_finite(result: NodeResult) -> bool:
    """Whether an output has a NaN or an infinity that no input has."""
    outputs = [value.arrays[0] for value in result.outputs.values() if not value.is_finite]
    if not outputs or result.node.bodies:
        return False
    inputs = [value.arrays[0] for value in result.inputs.values() if is_float(value.dtype)]
    return any(
        any(test(x).any() for x in outputs) and not any(test(x).any() for x in inputs)
        for test in (np.isnan, np.isinf)
    )


def _is_masked(value: Value) -> bool:
    """Whether some elements are finite, and the rest are minus infinity, as in masked logits."""
    array = value.to_model_array()
    return bool(np.isfinite(array).any() and (array < np.inf).all())


def _describe_missing_kernel(result: NodeResult) -> str:
    node = result.node
    return (
        f"the CPU cannot run {node.node.label} {node.name!r} ({' '.join(result.error.split())[:200]}); "
        "export the model with operators that ONNX Runtime implements"
    )
