"""Classifies given outputs, as if a target had returned them."""

import numpy as np

from conformance.oracle.cpu import run_on_cpu
from conformance.oracle.references import References


def as_float32(values):
    return np.array(values, np.float32)


def as_float16(values):
    return np.array(values, np.float16)


def classify(case, *outputs, cpu=None):
    references = References(case, run_on_cpu(case) if cpu is None else cpu)
    return references.get_rejection() or references.classify_outputs(outputs)
