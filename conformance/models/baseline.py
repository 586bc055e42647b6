"""A model's runs with their reference outputs. Any session of the model, or of an equivalent one, is held to it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from conformance.core.errors import UserError
from conformance.core.outcome import Outcome
from conformance.execution.worker import Worker
from conformance.models.comparison import L2_MARGIN, Comparison, compare_tensor
from conformance.models.derived_models import write_truncated_model
from conformance.models.distances import Distance, get_max_distance
from conformance.models.end_to_end import Outputs, run_session
from conformance.models.graph import Model
from conformance.models.reference import ExpectedTensor, ReferenceRun, SkippedRun
from conformance.models.reference_runner import compute_expected_tensors, stream_reference_runs
from conformance.models.rounding_noise import RoundingNoise
from conformance.models.runs import Run, RunPlanner
from conformance.models.step_stream import stream_steps
from conformance.models.steps import Step, adopt_files
from conformance.models.tensors import delete_when_unreferenced
from conformance.processes.supervisor import ProcessTerminated

REPEAT_LABEL = "repeat"
# A marginal failure gets more and stronger noise samples, which cross any rounding boundary that a target may.
_REFINED_SAMPLE_COUNT, _REFINED_AMPLITUDE, _REFINED_MARGIN = 6, 3.0, 1.5
_MAX_INTERMEDIATE_FLOOR = 0.02
_MAX_INTERMEDIATE_COUNT = 16


class Baseline:
    def __init__(self, model: Model, reference_worker: Worker, directory: Path) -> None:
        self.model, self.reference_worker, self.directory = model, reference_worker, directory
        self.references: list[ReferenceRun] = []  # in the order of the session
        self.skipped_runs: list[SkippedRun] = []
        self._expected: dict[tuple[int, str], ExpectedTensor] = {}  # by run index and key
        self._has_int8_inputs = False
        self._refined: set[tuple[int, str]] = set()

    @property
    def runs(self) -> list[Run]:
        return [reference.run for reference in self.references]

    def get_magnitudes(self) -> dict[str, float]:
        """By key, the largest finite absolute value of each float tensor in any run, computed in float32."""
        magnitudes: dict[str, float] = {}
        for reference in self.references:
            magnitudes |= {
                key: max(value, magnitudes.get(key, 0)) for key, value in reference.magnitudes.items()
            }
        return magnitudes

    def start_runs(self, planner: RunPlanner) -> Iterator[ReferenceRun]:
        """Starts the reference worker on the runs, so that it works while the target starts and loads the model."""
        stream = self.reference_worker.stream(stream_reference_runs, self.model, planner, self.directory)
        next(stream)
        return self._collect_runs(stream)

    def _collect_runs(self, stream: Iterator[ReferenceRun | SkippedRun]) -> Iterator[ReferenceRun]:
        try:
            for item in stream:
                if isinstance(item, SkippedRun):
                    self.skipped_runs.append(item)
                else:
                    adopt_files(item.sampled_steps)
                    yield self._add_reference(item)
        except ProcessTerminated as termination:
            raise UserError(f"ONNX Runtime's CPU crashed or timed out on the model: {termination}") from None
        first = self.references[0]
        run = replace(first.run, label=REPEAT_LABEL, has_node_sample=False)
        yield self._add_reference(replace(first, run=run, steps=[], sampled_steps=[], unchecked_reasons=[]))

    def _add_reference(self, reference: ReferenceRun) -> ReferenceRun:
        self._expected |= {(len(self.references), key): each for key, each in reference.outputs.items()}
        self.references.append(reference)
        return reference

    def allow_int8_inputs(self) -> None:
        """Raises the noise floors, for a target that is known to quantise the inputs of MatMulNBits."""
        self._has_int8_inputs = True
        for key, expected in self._expected.items():
            self._expected[key] = replace(
                expected, noise_floor=expected.int8_noise_floor or expected.noise_floor
            )

    def call_reference(self, function: Callable[..., Any], run_index: int, *arguments: Any) -> Any:
        """Calls a function of `reference_runner` on one run."""
        return self.reference_worker.call(
            function, self.model, self.runs, run_index, *arguments, self.directory
        )

    def stream_steps(
        self, run_index: int, checked_identities: Collection[bytes] | None = None
    ) -> Iterator[Step]:
        return stream_steps(
            self.reference_worker, self.model, self.runs, run_index, self.directory, checked_identities
        )

    def compare_outputs(self, outputs_by_run: Sequence[Outputs], first_index: int = 0) -> list[Comparison]:
        """`first_index` is the index of the run that gave the first of `outputs_by_run`."""
        comparisons = [
            compare_tensor(index, key, name, outputs[name], self._expected[index, key])
            for index, outputs in enumerate(outputs_by_run, first_index)
            for name, key in self.model.output_keys.items()
            if (index, key) in self._expected
        ]
        return self._confirm_failures(comparisons)

    def compare_intermediates(
        self,
        worker: Worker,
        model: Model,
        outputs_by_run: Sequence[Outputs],
        comparisons: Sequence[Comparison],
    ) -> tuple[list[Comparison], Outcome | None]:
        """Compares the last quiet tensors before each noisy output, in a session of `model` that is cut off there.

        Also returns that session's failure.
        """
        candidate_keys = {model.tensor_names[key]: key for key in model.main_graph_keys}
        keys_by_run: dict[int, list[str]] = {}
        for index, reference in enumerate(self.references):
            noisy_keys = [each.key for each in comparisons if each.run_index == index and each.is_noisy]
            if noisy_keys and reference.run.label != REPEAT_LABEL:
                keys = self._find_quiet_tensors(reference, noisy_keys)
                keys_by_run[index] = [key for key in keys if self.model.tensor_names[key] in candidate_keys]
        names = {key: self.model.tensor_names[key] for keys in keys_by_run.values() for key in keys}
        if not names:
            return [], None
        path = write_truncated_model(model, [candidate_keys[name] for name in names.values()], self.directory)
        references = [self.references[index] for index in keys_by_run]
        session = run_session(
            worker,
            model,
            references,
            self.directory,
            path=path,
            output_names=list(names.values()),
            feedback_outputs=outputs_by_run,
        )
        path.unlink()
        results = []
        for (index, keys), outputs in zip(keys_by_run.items(), session.outputs):
            if missing_keys := [key for key in keys if (index, key) not in self._expected]:
                expected = self._compute_expected(
                    index, missing_keys, [RoundingNoise(1, has_int8_inputs=self._has_int8_inputs)]
                )
                self._expected |= {(index, key): each for key, each in expected.items()}
            results += [
                compare_tensor(index, key, names[key], outputs[names[key]], self._expected[index, key], True)
                for key in keys
            ]
        return self._confirm_failures(results), session.failure

    def _confirm_failures(self, comparisons: list[Comparison]) -> list[Comparison]:
        """Refines the noise floors of the tensors that fail narrowly, and compares them again."""
        wrong_keys: set[str] = set()
        results = []
        for index in sorted({each.run_index for each in comparisons}):
            group = [each for each in comparisons if each.run_index == index]
            is_discontinuous = self.references[index].is_discontinuous
            marginal_keys = {
                each.key
                for each in group
                if each.is_wrong
                and each.key not in wrong_keys
                and (index, each.key) not in self._refined
                and not each.is_gross(is_discontinuous)
            }
            if marginal_keys:
                self._refine_noise_floors(index, marginal_keys)
            for each in group:
                if each.key in marginal_keys:
                    expected = self._expected[index, each.key]
                    each = compare_tensor(
                        index, each.key, each.name, each.actual, expected, each.is_intermediate
                    )
                wrong_keys.update([each.key] * each.is_wrong)
                results.append(each)
        return results

    def _refine_noise_floors(self, index: int, keys: Collection[str]) -> None:
        is_repeat = self.references[index].run.label == REPEAT_LABEL
        for key in [key for key in keys if is_repeat and (0, key) in self._refined]:
            self._expected[index, key] = self._expected[0, key]
            self._refined.add((index, key))
        if not (keys := [key for key in keys if (index, key) not in self._refined]):
            return
        noises = [
            RoundingNoise(2 + seed, _REFINED_AMPLITUDE, has_int8_inputs=self._has_int8_inputs)
            for seed in range(_REFINED_SAMPLE_COUNT)
        ]
        for key, refined in self._compute_expected(index, keys, noises).items():
            floor = Distance(*(each * _REFINED_MARGIN / L2_MARGIN for each in refined.noise_floor))
            # Stronger noise does not widen the spread of a chaotic output, so its RMS keeps the full margin.
            floor = floor._replace(log_scale=refined.noise_floor.log_scale)
            expected = self._expected[index, key]
            self._expected[index, key] = replace(
                expected, noise_floor=get_max_distance([expected.noise_floor, floor])
            )
            self._refined.add((index, key))

    def _compute_expected(
        self, index: int, keys: Collection[str], noises: Sequence[RoundingNoise]
    ) -> dict[str, ExpectedTensor]:
        expected: dict[str, ExpectedTensor] = self.call_reference(
            compute_expected_tensors, index, keys, noises
        )
        for each in expected.values():
            delete_when_unreferenced(each.tensor)
        return expected

    def _find_quiet_tensors(self, reference: ReferenceRun, noisy_keys: Sequence[str]) -> list[str]:
        """The deepest float tensors with a low noise floor from which the tensors `noisy_keys` are computed."""
        model, floors = self.model, reference.noise_floors
        visited, pending = set(noisy_keys), list(noisy_keys)
        quiet_keys: list[str] = []
        while pending:
            producer = model.producers.get(pending.pop())
            for key in sorted(set(producer.reads if producer else ()) - visited):
                visited.add(key)
                is_quiet = key in reference.magnitudes and floors.get(key, 1) <= _MAX_INTERMEDIATE_FLOOR
                (quiet_keys if is_quiet and key in model.main_graph_keys else pending).append(key)
        depths: dict[str, int] = {}
        for node in model.graph.nodes:
            depths |= dict.fromkeys(
                node.writes, 1 + max((depths.get(key, 0) for key in node.reads), default=0)
            )
        return sorted(quiet_keys, key=depths.__getitem__)[-_MAX_INTERMEDIATE_COUNT:]
