"""`conformance profile`: times models on the target and on the CPU, and explains the difference."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from conformance.commands.model import open_pipeline
from conformance.models.check import ModelCheck, create_checks
from conformance.models.reference import ExpectedTensor
from conformance.models.settings import ModelSettings
from conformance.profiling.profiler import ModelProfiler, Signature
from conformance.reports.model import Report
from conformance.reports.terminal import Progress


def _count_weight_bytes(check: ModelCheck) -> int:
    return sum(each.nbytes for each in check.original_model.weights.values()) if check.original_model else 0


def profile_models(
    paths: Sequence[Path], settings: ModelSettings, progress: Progress | None = None
) -> Report:
    """`settings.path` is ignored. Of a directory's variants the largest is first, as the most accurate."""
    with open_pipeline(replace(settings, jobs=1), progress) as (pipeline, directory):
        profilers, first_outputs = [], dict[Signature, ExpectedTensor]()
        has_unique_names = len({path.name for path in paths}) == len(paths)
        for path in paths:
            checks = create_checks(replace(settings, path=path), directory)
            label = path.name if has_unique_names else "/".join(path.parts[-3:])
            for check in sorted(checks, key=lambda each: -_count_weight_bytes(each)):
                name = "/".join(filter(None, [label * (len(paths) > 1 or not check.variant), check.variant]))
                profilers.append(ModelProfiler(pipeline, check, name, first_outputs))
        return pipeline.run_sources(profilers)
