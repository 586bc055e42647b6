"""Dropout, which is random in training mode."""

import numpy as np

from conformance.core.dtypes import BOOL, FLOAT32
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding.distributions import BernoulliApprox
from conformance.sampling.draw import Call, Draw
from conformance.sampling.values import FULL_RANGES


def _draw_dropout(draw: Draw) -> Call:
    x, ratio = (
        draw.tensor(draw.shape(label="shape"), values=FULL_RANGES, label="input"),
        draw.choice(None, 0.25, 0.0, 0.875, label="ratio"),
    )
    if draw.opset < 12:
        return Call(
            [x],
            {"ratio": ratio},
            outputs=2 if draw.opset >= 10 and draw.boolean(0.3, label="has_mask") else 1,
        )
    training = draw.optional(np.array(draw.boolean(label="training")), label="has_training")
    inputs = [
        x,
        None if ratio is None else np.array(ratio, draw.choice(FLOAT32, draw.dtype, label="ratio.dtype")),
        training,
    ]
    return Call(
        inputs,
        {"seed": draw.optional(7, 0.2, label="has_seed")},
        outputs=draw.choice(1, 2, label="output_count"),
    )


@operator(_draw_dropout)
def Dropout(
    x: Approx,
    ratio: Approx | float | None = None,
    training_mode: Approx | None = None,
    *,
    seed: int = 0,
    opset: int,
) -> tuple[Approx, Approx]:
    """Before opset 12, the mask is undefined in inference mode."""
    mask = Approx.exact(np.ones(x.shape), BOOL if opset >= 10 else x.dtype)
    rate = ratio.value.item() if isinstance(ratio, Approx) else 0.5
    if training_mode is None or not training_mode.value.item() or rate == 0:
        return x, mask.mask_undefined(np.array(opset < 12))
    if not 0 < rate < 1:
        raise ValueError(f"ratio is {rate}, and must be at least 0 and below 1")
    probability = 1 - x.make_constant(rate)
    return BernoulliApprox(x / probability, probability), BernoulliApprox(mask, probability)
