"""Attributes a crash of the CPU provider on a graph to its nodes, since a crash names no kernel."""

from collections.abc import Set
from dataclasses import dataclass

from conformance.core.case import Case
from conformance.operators.interpreter import compute_all_tensors
from conformance.oracle.cpu import NoOutput, run_cpu_session
from conformance.processes.phases import Phase, PhaseCallback
from conformance.processes.supervisor import ProcessTerminated, SupervisedProcess


@dataclass
class _CpuRunner:
    on_phase: PhaseCallback

    def can_run(self, case: Case) -> bool:
        self.on_phase(Phase.CPU, case.size)
        return not isinstance(run_cpu_session(case), NoOutput)

    def close(self) -> None:
        pass


def can_cpu_run_nodes(case: Case, op_types: Set[str]) -> bool:
    """Runs each node of `op_types` alone, in another process. False also if `case` has no node of such a type."""
    nodes = [node for node in case.nodes if node.op in op_types]
    if {node.op for node in nodes} != op_types:
        return False
    try:
        tensors = compute_all_tensors(case)
    except Exception:
        return False
    node_cases = (
        Case(
            case.name,
            (node,),
            {name: x for name, x in tensors.items() if name not in node.outputs},  # a subgraph may read any
            tuple(filter(None, node.outputs)),
            case.opsets,
            constants=case.constants,
        )
        for node in nodes
    )
    try:
        with SupervisedProcess(_CpuRunner) as process:
            return all(process.call(_CpuRunner.can_run, each) for each in node_cases)
    except ProcessTerminated:
        return False
