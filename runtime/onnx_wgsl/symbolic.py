"""Symbolic integers, with which one recording covers many input shapes.

An input dimension that varies is a `Symbol`. Arithmetic on it appends instructions to a `Trace`. A comparison, or a
conversion to a Python number, appends a guard: the trace then applies only to inputs that give the same result.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

type Operation = Callable[[int, int], int]


class Trace:
    """A straight-line integer program over registers. Each distinct expression has one register."""

    def __init__(self) -> None:
        self.values: list[int] = []  # of the registers, in the recorded run
        self._registers: dict[object, int] = {}  # by constant or expression
        self._symbols: dict[int, Symbol] = {}  # by value: the dimensions that the graph can observe
        self._derived: dict[int, Symbol] = {}  # by value: sums and products of those
        self._instructions: list[tuple[int, Operation, int, int]] = []
        self._guards: set[int] = set()
        self._inputs: list[int] = []  # the register of each input dimension
        self._input_symbols: dict[int, int] = {}  # from register to input index

    @property
    def is_symbolic(self) -> bool:
        return bool(self._input_symbols)

    def add_input(self, value: int, *, varies: bool) -> int:
        """Declares the next input dimension. Varying dimensions with equal values share a symbol."""
        result: Any = value
        if varies and value > 1:
            if value not in self._symbols:
                self._input_symbols[len(self.values)] = len(self._inputs)
                self._symbols[value] = Symbol(self, len(self.values), value)
                self.values.append(value)
            result = self._symbols[value]
        self._inputs.append(self.get_register(result))
        return result

    def get_register(self, value: "int | Symbol") -> int:
        if isinstance(value, Symbol):
            return value.register
        if value not in self._registers:
            self._registers[value] = len(self.values)
            self.values.append(value)
        return self._registers[value]

    def find_symbol(self, value: int) -> int:
        """Returns a dimension, or a simple expression of one, that has `value` in the recorded run; else `value`."""
        return cast(int, self._symbols.get(value, self._derived.get(value, value))) if value > 1 else value

    def expose(self, symbol: "Symbol") -> None:
        """Notes that the graph has the value of `symbol` in a tensor, so that `find_symbol` may return it."""
        self._symbols.setdefault(symbol.value, symbol)

    def compute(self, operation: Operation, left: "int | Symbol", right: "int | Symbol") -> "Symbol":
        expression = (operation, self.get_register(left), self.get_register(right))
        if expression not in self._registers:
            value = operation(self.values[expression[1]], self.values[expression[2]])
            self._registers[expression] = len(self.values)
            self._instructions.append((len(self.values), *expression))
            self.values.append(value)
        register = self._registers[expression]
        symbol = Symbol(self, register, self.values[register])
        if operation in (operator.add, operator.sub, operator.mul) and all(
            isinstance(x, int) or x.value in self._symbols for x in (left, right)
        ):
            self._derived.setdefault(symbol.value, symbol)
        return symbol

    def guard(self, symbol: "Symbol") -> int:
        self._guards.add(symbol.register)
        return symbol.value

    def evaluate(self, dimensions: Sequence[int]) -> list[int] | None:
        """Returns the registers for these input dimensions, or None if a guard fails."""
        values = self.values.copy()
        for register, index in self._input_symbols.items():
            values[register] = dimensions[index]
        if [values[register] for register in self._inputs] != dimensions:
            return None
        try:
            for target, operation, left, right in self._instructions:
                values[target] = operation(values[left], values[right])
        except ZeroDivisionError:
            return None
        return values if all(values[register] == self.values[register] for register in self._guards) else None


def _define_arithmetic(
    operation: Operation, neutral: int | None = None, *, reflected: bool = False
) -> Callable[["Symbol", Any], Any]:
    def compute(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, int | Symbol):
            return operation(other, int(self)) if reflected else operation(int(self), other)
        if isinstance(other, int):
            if other == neutral:
                return self
            if other == 0 and operation is operator.mul:
                return 0
        return self.trace.compute(operation, *((other, self) if reflected else (self, other)))

    return compute


def _define_comparison(operation: Operation) -> Callable[["Symbol", Any], bool]:
    def compare(self: "Symbol", other: Any) -> bool:
        if isinstance(other, int | Symbol):
            return bool(self.trace.guard(self.trace.compute(operation, self, other)))
        return bool(operation(int(self), other)) if hasattr(other, "__float__") else NotImplemented

    return compare


class Symbol:
    """Stands in for an `int`. It is not a subclass, so that no use of its value escapes the trace."""

    __slots__ = ("register", "trace", "value")

    def __init__(self, trace: Trace, register: int, value: int) -> None:
        self.trace, self.register, self.value = trace, register, value

    __add__ = __radd__ = _define_arithmetic(operator.add, 0)
    __mul__ = __rmul__ = _define_arithmetic(operator.mul, 1)
    __sub__, __rsub__ = _define_arithmetic(operator.sub, 0), _define_arithmetic(operator.sub, reflected=True)
    __mod__, __rmod__ = _define_arithmetic(operator.mod), _define_arithmetic(operator.mod, reflected=True)
    __floordiv__ = _define_arithmetic(operator.floordiv, 1)
    __rfloordiv__ = _define_arithmetic(operator.floordiv, reflected=True)
    __lt__, __le__ = _define_comparison(operator.lt), _define_comparison(operator.le)
    __gt__, __ge__ = _define_comparison(operator.gt), _define_comparison(operator.ge)
    __eq__, __ne__ = _define_comparison(operator.eq), _define_comparison(operator.ne)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return self.trace.guard(self)

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)

    def bit_length(self) -> int:
        return self.trace.guard(self.trace.compute(_get_bit_length, self, 0))


def _get_bit_length(value: int, _: int) -> int:
    return value.bit_length()


def is_symbol(value: object) -> bool:
    return type(value) is Symbol


def get_value(number: Any) -> Any:
    """Returns the value in the recorded run without a guard. The caller must make the replay recompute it."""
    return number.value if type(number) is Symbol else number


def resolve(numbers: Iterable[Any], registers: Sequence[int]) -> list[Any]:
    """Replaces each symbol by its value in `registers`."""
    return [registers[number.register] if type(number) is Symbol else number for number in numbers]
