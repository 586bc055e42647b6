"""Turns the diagnosis of a model into rewritten nodes and float32 regions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from onnx import GraphProto

from conformance.core.case import Node
from conformance.core.text import format_count
from conformance.execution.worker import Worker
from conformance.models.diagnosis import Diagnosis
from conformance.models.steps import Step
from conformance.workarounds.builder import NotApplicable, TensorInfo
from conformance.workarounds.failures import FailingRegion
from conformance.workarounds.graphs import get_opsets, iter_node_locations, load_model
from conformance.workarounds.inference import StaticAnalysis
from conformance.workarounds.precision import PrecisionPlanner, get_node_id
from conformance.workarounds.registry import Replacement, Rewrite, apply_rewrite
from conformance.workarounds.screening import Selection, select_rewrites


@dataclass
class RewritePlan:
    replacements: dict[str, Replacement] = field(default_factory=dict)  # by node name
    operators: dict[str, str] = field(default_factory=dict)  # of the replaced nodes, by node name
    unresolved_names: list[str] = field(default_factory=list)
    stays_on_gpu: bool = True

    def list_changes(self) -> list[str]:
        groups: dict[tuple[str, str], list[str]] = {}
        for name, replacement in self.replacements.items():
            groups.setdefault((self.operators[name], replacement.description), []).append(name)
        return [
            f"{operator} ({names[0] if len(names) == 1 else format_count(len(names), 'node')}): {description}"
            for (operator, description), names in groups.items()
        ]


class Patcher:
    """`path` is the file whose `diagnosis` is given. `proto` is that file, and must not be edited."""

    def __init__(self, diagnosis: Diagnosis, path: Path) -> None:
        self.diagnosis, self.path, self.proto = diagnosis, path, load_model(path)
        self._locations = {each.name: each for each in iter_node_locations(self.proto)}

    @cached_property
    def _analysis(self) -> StaticAnalysis:
        return StaticAnalysis(self.proto)

    def get_node_name(self, step: Step) -> str:
        return self.diagnosis.baseline.model.nodes[step.index].name

    def _describe_tensors(self, step: Step) -> list[TensorInfo | None]:
        """For each input, then each output, of the step's node."""
        location, tensors = self._locations.get(self.get_node_name(step)), {**step.inputs, **step.outputs}
        keys = [*step.node.inputs, *step.node.outputs]
        # A function's tensor names are local, and its calls may differ.
        is_analyzed = location is not None and isinstance(location.bodies[-1], GraphProto)
        names = (
            [*location.node.input, *location.node.output] if location and is_analyzed else [""] * len(keys)
        )
        return [
            self._analysis.describe_tensor(name, tensors[key].dtype, tensors[key].shape)
            if key in tensors
            else None
            for name, key in zip(names, keys)
        ]

    def _name_tensors(self, node: Node, step: Step) -> dict[str, TensorInfo]:
        infos = self._describe_tensors(step)
        return {name: info for name, info in zip((*node.inputs, *node.outputs), infos) if info is not None}

    def _apply_rewrites(self, step: Step, rewrites: Sequence[Rewrite]) -> Replacement:
        location = self._locations.get(self.get_node_name(step))
        if location is None or any(attribute.ref_attr_name for attribute in location.node.attribute):
            raise NotApplicable
        node = Node.from_proto(location.node)
        return apply_rewrite(node, self._name_tensors(node, step), get_opsets(self.proto), *rewrites)

    def plan_rewrites(
        self, worker: Worker, regions: Sequence[FailingRegion], *, require_gpu: bool = False
    ) -> RewritePlan:
        """Identical layers share the rewrite that the first of them passed with."""
        plan, preferred = RewritePlan(), list[tuple[Rewrite, ...]]()
        selections: dict[object, Selection | None] = {}
        for region in regions:
            tensors: dict[str, TensorInfo] = {}
            for node, step in zip(region.case.nodes, region.steps):
                tensors |= self._name_tensors(node, step)
            key = (*(step.layer_identity for step in region.steps), *tensors.values())
            if key not in selections:
                selections[key] = select_rewrites(
                    worker, region.case, tensors, preferred, require_gpu=require_gpu
                )
            try:
                if (selection := selections[key]) is None:
                    raise NotApplicable
                replacements = {
                    region.steps[index]: self._apply_rewrites(region.steps[index], each.rewrites)
                    for index, each in selection.replacements.items()
                }
            except NotApplicable:
                plan.unresolved_names += map(self.get_node_name, region.steps)
                continue
            for step, replacement in replacements.items():
                plan.replacements[self.get_node_name(step)] = replacement
                plan.operators[self.get_node_name(step)] = step.node.label
                preferred.append(replacement.rewrites)
            plan.stays_on_gpu &= selection.stays_on_gpu
        return plan

    def iter_float32_regions(self, planner: PrecisionPlanner) -> Iterator[tuple[str, set[str]]]:
        """Yields regions of growing size, each with the reason for its nodes."""
        baseline = self.diagnosis.baseline
        by_key = baseline.get_magnitudes()
        peak_keys = {key for reference in baseline.references for key in reference.peak_keys}
        magnitudes: dict[str, float] = {}
        peak_names, overflowing_ids = set(), set()
        explained_indices = {index for each in self.diagnosis.explanations for index in each.node_indices}
        for node in baseline.model.nodes.values():
            if location := self._locations.get(node.name):
                for name, key in zip(location.node.output, node.node.outputs):
                    magnitudes[name] = max(magnitudes.get(name, 0), by_key.get(key, 0))
                    peak_names.update([name] * (key in peak_keys))
                overflowing_ids.update([get_node_id(location.node)] * (node.index in explained_indices))
        region = planner.select_overflowing(magnitudes, peak_names) | overflowing_ids
        regions: Mapping[str, set[str]] = {
            "those near float16's limits, with their residual sums": region,
            "those near float16's limits, and all sums, reductions and normalisations": (
                region | planner.select_sensitive()
            ),
            "all that computed in float16": planner.select_all(),
        }
        previous: set[str] = set()
        for reason, each in regions.items():
            if each != previous:
                yield reason, (previous := each)
