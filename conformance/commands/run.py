"""`conformance run`"""

from conformance.pipeline.pipeline import Pipeline
from conformance.reports.model import Report
from conformance.reports.terminal import Progress
from conformance.sweeps.settings import RunSettings
from conformance.sweeps.source import SweepSource


def run_sweep(settings: RunSettings, progress: Progress | None = None) -> Report:
    pipeline = Pipeline(settings, progress, settings.paths)
    previous_failures = pipeline.list_previous_failures()
    return pipeline.run_sources([SweepSource(settings, pipeline.known, previous_failures)])
