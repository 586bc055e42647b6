"""Derives node times and transfers from ONNX Runtime's trace events."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.reports.fix_results import NodeTime, Transfer
from conformance.targets.ort_common import CPU_PROVIDER

type Event = Mapping[str, Any]

TO_CPU, TO_GPU = "to CPU", "to GPU"
_DIRECTIONS = {"MemcpyToHost": TO_CPU, "MemcpyFromHost": TO_GPU}
# Their events span the events of their subgraphs' nodes.
_CONTROL_FLOW_OPERATORS = ("If", "Loop", "Scan")


@dataclass(frozen=True)
class NodeEvent:
    name: str
    operator: str
    device: str
    ms: float
    output_bytes: int
    input_types: Sequence[Any]  # each {element type: shape}
    output_types: Sequence[Any]


@dataclass(frozen=True)
class Breakdown:
    """Of one run."""

    parts: dict[str, float]
    operators: list[NodeTime]
    nodes: list[NodeTime]
    transfers: list[Transfer]


def _parse_node_event(event: Event) -> NodeEvent:
    arguments = event["args"]
    return NodeEvent(
        event["name"].removesuffix("_kernel_time"),
        arguments["op_name"],
        "CPU" if arguments["provider"] == CPU_PROVIDER else "GPU",
        event["dur"] / 1000,
        int(arguments.get("output_size", 0)),
        arguments.get("input_type_shape", ()),
        arguments.get("output_type_shape", ()),
    )


def _find_forcing_node(
    events: Sequence[NodeEvent], index: int, predecessors: Mapping[str, set[str]]
) -> NodeEvent | None:
    """The CPU node that reads or wrote the tensor that `events[index]` copies.

    The trace has no tensor names, so a tensor is matched by type and shape, and then by the edges of the graph.
    """
    copy, later = events[index], events[index + 1 :]
    tensor = next(iter(copy.output_types), None)
    if _DIRECTIONS[copy.operator] == TO_CPU:
        return next((each for each in later if each.device == "CPU" and tensor in each.input_types), None)
    producers = [
        each for each in events[:index][::-1] if each.device == "CPU" and tensor in each.output_types
    ]
    consumer = next((each for each in later if each.device == "GPU" and tensor in each.input_types), None)
    names = predecessors.get(consumer.name, ()) if consumer else ()
    return next((each for each in producers if each.name in names), next(iter(producers), None))


def _iter_transfers(events: Sequence[NodeEvent], predecessors: Mapping[str, set[str]]) -> Iterator[Transfer]:
    for index, event in enumerate(events):
        if direction := _DIRECTIONS.get(event.operator):
            node = _find_forcing_node(events, index, predecessors)
            name, operator = (node.name, node.operator) if node else ("", "")
            yield Transfer(name, operator, event.output_bytes, direction, event.ms)


def _sum_times(times: Iterable[NodeTime], *, by_operator: bool) -> list[NodeTime]:
    groups = defaultdict(list)
    for each in times:
        groups["" if by_operator else each.name, each.operator, each.device].append(each)
    totals = []
    for key, group in groups.items():
        gpu_times = [each.gpu_ms for each in group if each.gpu_ms is not None]
        ms, transfer_ms = sum(each.ms for each in group), sum(each.transfer_ms for each in group)
        gpu_ms = round(sum(gpu_times), 3) if gpu_times else None
        totals.append(NodeTime(*key, round(ms, 3), gpu_ms, round(transfer_ms, 3), len(group)))
    return sorted(totals, key=lambda each: -(max(each.ms, each.gpu_ms or 0) + each.transfer_ms))


def _get_gpu_times(trace: Sequence[Event], events: Sequence[NodeEvent], run_count: int) -> dict[str, float]:
    """The median GPU milliseconds by node name. Timestamps are on another clock, so dispatches match by order.

    The dispatches of unnamed nodes carry only their operator. If their number differs between those nodes,
    each node gets an equal share of the operator's time.
    """
    durations = defaultdict(list)
    for event in trace:
        if event["cat"] == "Api":  # the native provider: node&operator&program
            name, _, operator = event["name"].rpartition("&")[0].rpartition("&")
        elif event["cat"] == "Kernel":  # JSEP
            name, operator = event["name"], event["args"]["op_name"]
        else:
            continue
        durations[name, operator].append(event["dur"] / 1000)
    names_by_key = defaultdict(list)
    for each in events:
        if each.device == "GPU":
            names_by_key[each.name * ((each.name, each.operator) in durations), each.operator].append(
                each.name
            )
    gpu_times: dict[str, float] = {}
    for key, names in names_by_key.items():
        if dispatch_count := len(durations[key]) // run_count:  # any others precede the first run
            times = np.median(
                np.reshape(durations[key][-dispatch_count * run_count :], (run_count, -1)), axis=0
            )
            if dispatch_count % len(names):
                times = np.full(len(names), times.sum() / len(names))
            for name, node_times in zip(names, times.reshape(len(names), -1)):
                gpu_times[name] = gpu_times.get(name, 0) + float(node_times.sum())
    return gpu_times


def analyze_trace(
    trace: Sequence[Event], first_run_index: int, predecessors: Mapping[str, set[str]]
) -> Breakdown | None:
    """Analyses the run of median duration among those from `first_run_index` on. All runs have the same inputs.

    `predecessors` has, by node name, the names of the nodes whose outputs it reads.
    """
    runs = [event for event in trace if event["name"] == "model_run"]
    if not (timed_runs := sorted(runs[first_run_index:], key=lambda event: event["dur"])):
        return None
    run = timed_runs[(len(timed_runs) - 1) // 2]
    in_run = sorted(
        (event for event in trace if run["ts"] <= event["ts"] <= run["ts"] + run["dur"]),
        key=lambda event: event["ts"],
    )
    events = [
        _parse_node_event(event)
        for event in in_run
        if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _CONTROL_FLOW_OPERATORS
    ]
    transfers = sorted(_iter_transfers(events, predecessors), key=lambda each: (-each.ms, -each.bytes))
    gpu_times = _get_gpu_times(trace, events, len(runs))
    transfer_times: Counter[Any] = Counter()
    for transfer in transfers:
        transfer_times[transfer.node] += transfer.ms  # type: ignore[assignment]
    times = [
        NodeTime(
            e.name, e.operator, e.device, e.ms, gpu_times.pop(e.name, None), transfer_times.pop(e.name, 0)
        )
        for e in events
        if e.operator not in _DIRECTIONS
    ]
    executions = [event["dur"] for event in in_run if event["name"].endswith("Executor::Execute")]
    parts = {
        "transfers": sum(each.ms for each in transfers),
        "CPU nodes": sum(each.ms for each in times if each.device == "CPU"),
        "GPU submission": sum(each.ms for each in times if each.device == "GPU"),
        "inputs and outputs": (run["dur"] - max(executions, default=run["dur"])) / 1000,
    }
    return Breakdown(
        {name: round(ms, 3) for name, ms in parts.items()},
        _sum_times(times, by_operator=True),
        _sum_times(times, by_operator=False),
        transfers,
    )
