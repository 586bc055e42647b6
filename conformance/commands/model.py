"""`conformance model`: checks a model, or each variant in a directory, on the pipeline."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from conformance.models.check import create_checks
from conformance.models.settings import ModelSettings
from conformance.pipeline.pipeline import Pipeline
from conformance.processes.launching import get_core_count
from conformance.reports.model import Report
from conformance.reports.terminal import Progress

MAX_DEFAULT_JOBS = 4  # one reference worker feeds them all


@contextmanager
def open_pipeline(settings: ModelSettings, progress: Progress | None) -> Iterator[tuple[Pipeline, Path]]:
    """Yields the pipeline of a command that runs models, and a directory for its temporary files."""
    jobs = settings.jobs or min(max(get_core_count() - 1, 1), MAX_DEFAULT_JOBS)
    pipeline = Pipeline(replace(settings, jobs=jobs), progress)
    with tempfile.TemporaryDirectory(prefix="conformance-", ignore_cleanup_errors=True) as directory:
        yield pipeline, Path(directory)


def check_model(settings: ModelSettings, progress: Progress | None = None) -> Report:
    with open_pipeline(settings, progress) as (pipeline, directory):
        return pipeline.run_sources(create_checks(settings, directory))
