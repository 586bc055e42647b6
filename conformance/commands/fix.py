"""`conformance fix`: checks a model, then searches for workarounds that pass the same check."""

from conformance.commands.model import open_pipeline
from conformance.models.check import create_checks
from conformance.models.settings import ModelSettings
from conformance.pipeline.source import CaseSource
from conformance.reports.model import Report
from conformance.reports.terminal import Progress
from conformance.workarounds.search import WorkaroundSearch


def fix_model(settings: ModelSettings, progress: Progress | None = None) -> Report:
    with open_pipeline(settings, progress) as (pipeline, directory):
        sources: list[CaseSource] = []
        for check in create_checks(settings, directory):
            sources += [check, WorkaroundSearch(pipeline, check)]
        return pipeline.run_sources(sources)
