"""The fork server imports this module once for all workers. Nothing here may open a GPU or start a thread."""

import gc

gc.disable()  # imports make no garbage; each worker enables it again

import conformance.execution.worker
import conformance.sweeps.batches
import conformance.triage.experiments
from conformance.operators.registry import get_operators

get_operators()
gc.freeze()

__all__ = ["conformance"]
