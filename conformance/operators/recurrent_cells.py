"""Logic shared by RNN, GRU and LSTM: activations, directions, layouts and variable sequence lengths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from conformance.core.dtypes import Array
from conformance.rounding import Approx
from conformance.rounding import functions as f
from conformance.rounding.recurrence import DEFAULT_PAIR_COUNT, run_recurrence


class Activation(NamedTuple):
    function: Callable[..., Approx]
    defaults: tuple[float, ...] = ()  # of alpha and beta, for those that the function takes


def _softplus(x: Approx) -> Approx:
    return f.maximum(x, 0) + f.log(f.exp(-abs(x)) + 1)


ACTIVATIONS = {
    "Tanh": Activation(f.tanh),
    "Sigmoid": Activation(f.sigmoid),
    "Relu": Activation(lambda x: f.maximum(x, 0)),
    "Affine": Activation(lambda x, a, b: x * a + b, (1.0, 0.0)),
    "LeakyRelu": Activation(lambda x, a: f.maximum(x, 0) + f.minimum(x, 0) * a, (0.01,)),
    "ThresholdedRelu": Activation(lambda x, a: f.where(f.compare(np.greater_equal, x, a), x, 0), (1.0,)),
    "ScaledTanh": Activation(lambda x, a, b: f.tanh(x * b) * a, (1.0, 1.0)),
    "HardSigmoid": Activation(lambda x, a, b: f.minimum(f.maximum(x * a + b, 0), 1), (0.2, 0.5)),
    "Elu": Activation(lambda x, a: f.maximum(x, 0) + (f.exp(f.minimum(x, 0)) - 1) * a, (1.0,)),
    "Softsign": Activation(lambda x: x / (abs(x) + 1)),
    "Softplus": Activation(_softplus),
}
_ACTIVATIONS_BY_LOWERCASE_NAME = {name.lower(): activation for name, activation in ACTIVATIONS.items()}
IS_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}

# Maps the projected input, the state and the state's tolerances to the next state. H is the first state tensor.
type Cell = Callable[[Approx, Sequence[Approx], Sequence[Array]], Sequence[Approx]]


@dataclass(frozen=True)
class Layer:
    """The attributes common to RNN, GRU and LSTM. A state tensor is [copies, directions, batch, hidden]."""

    activations: Sequence[str]
    default_activations: Sequence[str]  # for one direction, if `activations` is empty
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0
    pair_count: int = DEFAULT_PAIR_COUNT  # not an attribute; see `run_recurrence`

    def get_activations(self) -> list[Callable[[Approx], Approx]]:
        """Returns the activation functions that ONNX calls f, g and h."""
        count, directions = len(self.default_activations), len(IS_REVERSED[self.direction])
        names = self.activations or [*self.default_activations] * directions
        parameters = iter(self.activation_alpha), iter(self.activation_beta)
        selected = [_ACTIVATIONS_BY_LOWERCASE_NAME[name.lower()] for name in names[: count * directions]]
        bound = [
            (activation.function, *map(next, parameters, activation.defaults)) for activation in selected
        ]
        if len(bound) < count * directions:
            raise ValueError(f"{count * directions} activations are needed")
        return [partial(_apply_activations, bound[role::count]) for role in range(count)]

    def clip_gate(self, x: Approx) -> Approx:
        """Applies `clip` to a gate's pre-activation, which is undefined if it may overflow."""
        x = x.mask_overflow()
        return x if self.clip is None else f.minimum(f.maximum(x, -self.clip), self.clip).add_rounding_error()

    def run(
        self,
        cell: Cell,
        projected: Approx,
        lens: Approx | None,
        initial: Sequence[Approx | None],
        hidden: int,
    ) -> list[Approx]:
        """Returns Y and the final state. `projected` is [directions, steps, batch, gates * hidden]."""
        directions, steps, batch, _ = projected.shape
        lengths = np.full(batch, steps) if lens is None else lens.value.reshape(batch)
        backward = np.array(IS_REVERSED[self.direction]).reshape(directions, 1)
        if not ((lengths >= 0) & (lengths <= steps)).all() or self.hidden_size not in (None, hidden):
            raise ValueError("sequence_lens or hidden_size is inconsistent with the input shapes")
        count = np.arange(steps).reshape(-1, 1, 1)
        is_active = (count < lengths)[..., None]
        # The time index that each step reads. It is its own inverse, so it also maps outputs to steps.
        time = np.where(backward & (count < lengths), lengths - 1 - count, count)
        rows = np.arange(directions)[:, None], np.arange(batch)
        ordered = projected[rows[0], time, rows[1]]

        def step(index: int, state: Sequence[Approx], tolerances: Sequence[Array]) -> Sequence[Approx]:
            if is_active[index].all():
                return cell(ordered[index], state, tolerances)
            padded_state = f.where(
                (index <= lengths)[:, None], state[0], 0
            )  # ONNX Runtime zero-pads finished sequences
            next_state = cell(ordered[index], [padded_state, *state[1:]], tolerances)
            return [f.where(is_active[index], new, old) for new, old in zip(next_state, state)]

        zeros = Approx.exact(np.zeros((directions, batch, hidden)), projected.dtype)
        start = [zeros if x is None else self.to_time_major(x).reshape(*zeros.shape) for x in initial]
        history = run_recurrence(step, start, steps, self.pair_count)
        y = f.where(is_active, f.combine(np.stack, [state[0] for state in history])[(time + 1, *rows)], 0)
        is_empty = (lengths == 0)[:, None]
        finals = [self.to_time_major(f.where(~is_empty, x, 0).mask_undefined(is_empty)) for x in history[-1]]
        results = [y.transpose(2, 0, 1, 3) if self.layout else y, *finals]
        return [x.mask_undefined(np.array(lens is not None and lens.error.any())) for x in results]

    def to_time_major(self, x: Approx) -> Approx:
        return x.transpose(1, 0, 2) if self.layout else x


def _apply_activations(by_direction: Sequence[tuple[Any, ...]], x: Approx) -> Approx:
    if len(set(by_direction)) == 1:
        function, *parameters = by_direction[0]
        return function(x, *parameters)
    return f.concatenate(
        [_apply_activations([activation], x[:, i : i + 1]) for i, activation in enumerate(by_direction)], 1
    )


def split_last_axis(x: Approx, count: int) -> list[Approx]:
    """Splits the last axis into `count` equal parts."""
    split = x.reshape(*x.shape[:-1], count, x.shape[-1] // count)
    return [split[..., index, :] for index in range(count)]


def multiply_state(state: Approx, weights: Approx) -> Approx:
    """Returns `state @ weights`, with the copies folded into the rows of one product per direction."""
    copies, directions, batch, hidden = state.shape
    product = state.transpose(1, 0, 2, 3).reshape(directions, copies * batch, hidden) @ weights
    return product.reshape(directions, copies, batch, weights.shape[-1]).transpose(1, 0, 2, 3)


def project_inputs(x: Approx, weights: Approx, bias: Approx | None) -> Approx:
    """Returns `x @ weights` plus both halves of `bias`. `weights` is [directions, inputs, gates * hidden]."""
    steps, batch, inputs = x.shape
    product = x.reshape(steps * batch, inputs) @ weights
    for half in [] if bias is None else split_last_axis(bias[:, None], 2):
        product = product + half.add_rounding_error(2)  # a kernel may add it to any partial sum
    return product.reshape(len(weights.value), steps, batch, weights.shape[-1])
