"""One record for each operator: its generator, and its definition, which gives reference values and error bounds."""

import difflib
import importlib
import inspect
import math
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

import onnx
from onnx import helper

from conformance.core.case import Case, Node, get_operator_label
from conformance.core.dtypes import FLOATS, GENERATED_DTYPES, Array, DType
from conformance.core.errors import UserError
from conformance.rounding import Approx
from conformance.sampling.draw import Call, Draw
from conformance.sampling.layers import LayerBuilder

MICROSOFT = "com.microsoft"
NHWC = "com.ms.internal.nhwc"
OLDEST_OPSET = 7
_WIDELY_SUPPORTED_OPSET = 19


@dataclass(frozen=True)
class NodeInvocation:
    """A node with its inputs, where an omitted input is None."""

    inputs: Sequence[Array | None]
    attributes: dict[str, Any]
    opset: int


type HugeForm = Literal["tiled", "direct"] | None


@dataclass(frozen=True, eq=False)
class Layer:
    """A generator of cases that resemble a part of a real model. See `layer`."""

    build: Callable[[LayerBuilder], object]
    weight: float
    min_opset: int
    max_opset: float
    dtypes: Sequence[DType]
    huge: HugeForm
    is_large: bool


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    domain: str
    family: str  # the module that registers it
    generate: Callable[[Draw], Call]
    define: Callable[..., Any]
    explicit_dtypes: Sequence[DType] | None
    explicit_opsets: Sequence[int] | None
    cpu_fault: Callable[[NodeInvocation], str | None] | None
    uses_layers: bool = True  # False to draw only from `generate`

    def __reduce__(self) -> tuple[Any, ...]:
        """Generators may be lambdas, so another process looks the operator up."""
        return _get_operator, (self.label,)

    @property
    def label(self) -> str:
        return get_operator_label(self.name, self.domain)

    @cached_property
    def opsets(self) -> Sequence[int]:
        """The first opset of each version of the operator, the most widely supported version first."""
        if self.explicit_opsets is not None:
            return self.explicit_opsets
        versions, opset = [], onnx.defs.onnx_opset_version()
        while opset >= (1 if self.domain else OLDEST_OPSET) and onnx.defs.has(self.name, opset, self.domain):
            schema = onnx.defs.get_schema(self.name, opset, self.domain)
            if not schema.deprecated:
                versions.append(
                    schema.since_version if self.domain else max(schema.since_version, OLDEST_OPSET)
                )
            opset = schema.since_version - 1
        return sorted(
            versions,
            key=lambda version: (version > _WIDELY_SUPPORTED_OPSET, abs(version - _WIDELY_SUPPORTED_OPSET)),
        ) or [1]

    @cached_property
    def model_opsets(self) -> Sequence[int]:
        """The standard domain's opsets at which a model can hold the operator, in ascending order."""
        opsets = range(OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1)
        if self.domain:
            return opsets
        return [
            opset
            for opset in opsets
            if opset >= min(self.opsets)
            and not (onnx.defs.has(self.name, opset) and onnx.defs.get_schema(self.name, opset).deprecated)
        ]

    @cached_property
    def layers(self) -> Sequence[Layer]:
        """In an order that does not depend on the order of imports, the most common first."""
        return sorted(
            _layers[self.label] if self.uses_layers else (),
            key=lambda entry: (-entry.weight, entry.build.__name__),
        )

    @cache  # noqa: B019 (operators live as long as the process)
    def get_dtypes(self, opset: int) -> Sequence[DType]:
        """The types of the main input: the first input that accepts floats, or else input 0."""
        if not onnx.defs.has(self.name, opset, self.domain):
            return self.explicit_dtypes or FLOATS
        schema = onnx.defs.get_schema(self.name, opset, self.domain)
        parameter_types = [set(parameter.types) for parameter in (*schema.inputs, *schema.outputs)]
        if self.explicit_dtypes is not None:
            return [
                dtype
                for dtype in self.explicit_dtypes
                if any(_get_schema_type(dtype) in name for types in parameter_types for name in types)
            ]
        inputs = parameter_types[: len(schema.inputs) or 1]
        main = next((types for types in inputs if "tensor(float)" in types), parameter_types[0])
        return [dtype for dtype in GENERATED_DTYPES if _get_schema_type(dtype) in main]

    @property
    def is_random(self) -> bool:
        return self.family == "random" or "seed" in self._keywords

    @cached_property
    def _keywords(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.define).parameters)

    def evaluate(self, node: Node, inputs: Sequence[Approx | None], **context: Any) -> Sequence[Approx]:
        """`context` holds the optional keywords, of which the definition gets those that it declares."""
        keywords = {name: value for name, value in context.items() if name in self._keywords}
        results = self.define(*inputs, **node.attributes, **keywords)
        return results if isinstance(results, tuple | list) else (results,)


def _get_schema_type(dtype: DType) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"


_operators: dict[str, Operator] = {}
_layers: defaultdict[str, list[Layer]] = defaultdict(list)


def operator[Definition: Callable[..., Any]](
    generate: Callable[[Draw], Call],
    name: str = "",
    *,
    domain: str = "",
    types: Sequence[DType] | None = None,
    opsets: Sequence[int] | None = None,
    cpu_fault: Callable[[NodeInvocation], str | None] | None = None,
) -> Callable[[Definition], Definition]:
    """Registers a definition under its own name, or `name`.

    A definition takes `Approx` inputs by position and attributes by keyword, and raises if they are not valid.
    It may declare the keywords `opset`, `outputs` (the output count) and `run_graph` (evaluates a graph attribute).
    Types and opsets come from the ONNX schema unless given. `cpu_fault` returns the reason why ONNX Runtime's CPU
    kernel is known to violate the specification on a node, which excludes that kernel as a reference.
    """
    family = sys._getframe(1).f_globals["__name__"].rpartition(".")[2]

    def register(define: Definition) -> Definition:
        entry = Operator(name or define.__name__, domain, family, generate, define, types, opsets, cpu_fault)
        if _operators.setdefault(entry.label, entry) is not entry:
            raise ValueError(f"{entry.label} is registered twice")
        return define

    return register


def layer[Build: Callable[[LayerBuilder], object]](
    *labels: str,
    weight: float = 4,
    min_opset: int = 11,
    max_opset: float = math.inf,
    dtypes: Sequence[DType] = FLOATS,
    huge: HugeForm = "tiled",
    is_large: bool = False,
) -> Callable[[Build], Build]:
    """Registers a layer generator for the operators with these labels.

    It adds nodes to a `LayerBuilder`, and the tensors that no node reads are the case's outputs. `weight` is
    relative to the operator's other layers. `huge` says how it makes a case past 4 million elements:

    - "tiled": its samples are independent, and axis 0 of every run-time input and every output is the batch,
      so the batch is repeated;
    - "direct": it draws such a size itself at `Scale.HUGE`.

    With `is_large`, the case that every run has of this layer is of `Scale.LARGE`.
    """

    def register(build: Build) -> Build:
        for label in labels:
            _layers[label].append(Layer(build, weight, min_opset, max_opset, dtypes, huge, is_large))
        return build

    return register


def pattern[Build: Callable[[LayerBuilder], object]](
    *labels: str, min_opset: int = 11, dtypes: Sequence[DType] = FLOATS
) -> Callable[[Build], Build]:
    """Registers a subgraph that optimisers fuse, or that exporters write around the operator, as a rarer layer."""
    return layer(*labels, weight=1, min_opset=min_opset, dtypes=dtypes, huge=None)


@cache
def get_operators() -> dict[str, Operator]:
    """Imports the operator modules, and returns their records by label, in alphabetical order."""
    package = importlib.import_module("conformance.operators")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    if unknown := _layers.keys() - _operators.keys():
        raise ValueError(f"layers are registered for unknown operators: {sorted(unknown)}")
    return dict(sorted(_operators.items()))


def _get_operator(label: str) -> Operator:
    return get_operators()[label]


def get_families(case: Case) -> set[str]:
    """The families of the case's operators. Runtimes often share a kernel and its cache entry in a family."""
    return {get_operators()[node.label].family for node in case.nodes if node.label in get_operators()}


def resolve_labels(names: Iterable[str], also: Iterable[str] = ()) -> list[str]:
    """Maps user input to sorted labels. `names` are case-insensitive, and their domain is optional."""
    labels_by_name = {label.lower(): label for label in (*also, *get_operators())}
    labels_by_name |= {
        f"{entry.domain or 'ai.onnx'}.{entry.name}".lower(): label for label, entry in get_operators().items()
    }
    labels = []
    for name in names:
        if name.lower() not in labels_by_name:
            close_matches = difflib.get_close_matches(name.lower(), labels_by_name, 1)
            hint = (
                f"did you mean {labels_by_name[close_matches[0]]}?"
                if close_matches
                else "`conformance ops` lists them"
            )
            raise UserError(f"unknown operator {name!r}; {hint}")
        labels.append(labels_by_name[name.lower()])
    return sorted(set(labels))
