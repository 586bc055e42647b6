"""The registry of equivalent rewrites, and their application to one node."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from onnx import GraphProto

from conformance.core.case import Node
from conformance.workarounds.builder import Builder, NotApplicable, TensorInfo, Value, require


@dataclass(frozen=True)
class Rewrite:
    function: Callable[..., Any]
    operators: tuple[str, ...]  # labels; empty for every operator
    emits: tuple[str, ...]  # operators in its result to which a second rewrite may be applied

    @property
    def description(self) -> str:
        """The first line of the function's docstring."""
        return (self.function.__doc__ or "").splitlines()[0].removesuffix(".")

    def accepts_operator(self, label: str) -> bool:
        return not self.operators or label in self.operators

    def build(self, builder: Builder, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value | None]:
        require(self.accepts_operator(node.label))
        signature = inspect.signature(self.function)
        # Old opsets have attributes that later became inputs.
        parameters = (signature.parameters.get(name) for name in node.attributes)
        require(all(each is None or each.kind == each.KEYWORD_ONLY for each in parameters))
        try:
            signature.bind(builder, *inputs, **node.attributes)
        except TypeError:
            raise NotApplicable from None
        results = self.function(builder, *inputs, **node.attributes)
        return [results] if isinstance(results, Value) else results


@dataclass(frozen=True)
class Replacement:
    rewrites: tuple[Rewrite, ...]  # the outer one, then the inner one if any
    nodes: tuple[Node, ...]  # they read the replaced node's inputs and write its outputs

    @property
    def description(self) -> str:
        return "; ".join(each.description for each in self.rewrites)


_rewrites: list[Rewrite] = []


def rewrite[Function: Callable[..., Any]](
    *operators: str, emits: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Registers a function that takes a `Builder`, the node's inputs by position and its attributes by keyword.

    It returns the outputs, which must equal the node's for all input shapes. A node with an input or attribute that
    the function does not declare is not rewritten. Rewrites of an operator are tried in order of definition.
    """

    def register(function: Function) -> Function:
        _rewrites.append(Rewrite(function, operators, tuple(emits)))
        return function

    return register


@cache
def get_rewrites() -> list[Rewrite]:
    """The rewrites of specific operators come before the generic ones."""
    package = importlib.import_module("conformance.workarounds.rewrites")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return sorted(_rewrites, key=lambda each: (not each.operators, each.function.__module__))


def apply_rewrite(
    node: Node,
    tensors: Mapping[str, TensorInfo],
    opsets: Mapping[str, int],
    outer: Rewrite,
    inner: Rewrite | None = None,
) -> Replacement:
    """`inner` is applied to the nodes of `outer.emits` that `outer` builds. Raises `NotApplicable`.

    `tensors` describes the inputs and outputs of `node`.
    """
    require(not any(isinstance(value, GraphProto) for value in node.attributes.values()))
    intercepted_nodes = []

    def intercept(builder: Builder, emitted: Node, inputs: Sequence[Value | None]) -> Any:
        if inner is None or emitted.label not in outer.emits or not inner.accepts_operator(emitted.label):
            return None
        intercepted_nodes.append(emitted)
        builder.intercept, builder.source = None, emitted
        results = inner.build(builder, emitted, inputs)
        builder.intercept, builder.source = intercept, node
        return results

    # An output's name is unique in the model, which a node's name need not be.
    builder = Builder(node, opsets, f"{next(filter(None, node.outputs))}/fix", intercept)
    builder.output_dtypes = [tensors[name].dtype if name else None for name in node.outputs]
    inputs = [Value(builder, name, tensors[name]) if name else None for name in node.inputs]
    while inputs and inputs[-1] is None:
        inputs.pop()
    nodes = builder.bind_outputs(outer.build(builder, node, inputs))
    require(inner is None or intercepted_nodes)
    return Replacement((outer, inner) if inner else (outer,), tuple(nodes))


def generate_replacements(
    node: Node, tensors: Mapping[str, TensorInfo], opsets: Mapping[str, int]
) -> Iterator[Replacement]:
    """Yields the result of each applicable rewrite, then of each applicable pair."""
    rewrites = [each for each in get_rewrites() if each.accepts_operator(node.label)]
    pairs = [(outer, inner) for outer in rewrites for inner in get_rewrites() if inner is not outer]
    for outer, inner in [*((each, None) for each in rewrites), *pairs]:
        if inner is None or any(label in inner.operators for label in outer.emits):
            try:
                yield apply_rewrite(node, tensors, opsets, outer, inner)
            except NotApplicable:
                continue
