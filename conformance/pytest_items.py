"""Cases as pytest tests. They share one worker process, which is restarted after a crash."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from conformance import cli
from conformance.api import parse_failing_verdict
from conformance.casefile import Problem, compute_case_digest, read_cases
from conformance.cli.options import make_target_spec
from conformance.core.case import Case
from conformance.core.errors import UserError
from conformance.core.outcome import Outcome
from conformance.core.text import escape_line
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.execution.worker import Worker
from conformance.pipeline.pipeline import Pipeline
from conformance.pipeline.settings import PipelineSettings
from conformance.pytest_plugin import RUN_OPTIONS
from conformance.reports import formatting
from conformance.reports.model import Finding, KnownFailure
from conformance.triage.causes import summarize_node
from conformance.triage.features import CaseFeatures, normalize_message


class _SessionState:
    """The options and the worker that a session's tests share."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        arguments = [
            f"--{name}={value}" for name in RUN_OPTIONS for value in config.getoption(f"--conformance-{name}")
        ]
        try:
            options = cli.parse_options("run", arguments)
            fail_on = list(map(parse_failing_verdict, options["fail_on"]))
            settings = PipelineSettings(
                target=make_target_spec(options),
                jobs=1,
                timeout=options["timeout"],
                known=options["known"],
                fail_on=fail_on,
                out=None,
            )
            self.pipeline = Pipeline(settings)
        except UserError as error:
            raise pytest.Collector.CollectError(f"conformance: {error}") from None
        self.failing_verdicts = {*DIVERGENCES, Verdict.INVALID, *fail_on}

    @cached_property
    def worker(self) -> Worker | UserError:
        """A start-up error is cached, so that the target is opened only once."""
        stack = ExitStack()
        self._config.add_cleanup(stack.close)
        try:
            (worker,) = stack.enter_context(self.pipeline.open_workers()).workers
            worker.start()
        except UserError as error:
            return error
        return worker


_STATE = pytest.StashKey[_SessionState]()


class CaseFileTests(pytest.File):
    def collect(self) -> Iterator["CaseTest"]:
        if _STATE not in self.config.stash:
            self.config.stash[_STATE] = _SessionState(self.config)
        name_counts: Counter[str] = Counter()
        for case in read_cases(self.path):
            # In a test's id, "::" separates names and "[" starts parameters.
            name = escape_line(case.name).replace("::", ":").replace("[", "(").replace("]", ")")
            name_counts[name] += 1
            name += f" #{name_counts[name]}" if name_counts[name] > 1 else ""
            yield CaseTest.from_parent(self, name=name, case=case)


class CaseTest(pytest.Item):
    def __init__(self, *, case: Case | Problem, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.case = case
        self.extra_keyword_matches.update(case.operator.split("+"))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, int(self.case.origin.rpartition(":")[2]) - 1, self.name

    def runtest(self) -> None:
        case, state = self.case, self.config.stash[_STATE]
        if isinstance(case, Problem):
            outcome = Outcome(Verdict.INVALID, case.message)
        elif isinstance(state.worker, UserError):
            pytest.fail(f"conformance: {state.worker}", pytrace=False)
        else:
            outcome = state.worker.evaluate(case)
        verdict, operator = outcome.verdict, outcome.operator or case.operator
        self.user_properties.append(("verdict", str(verdict)))
        if verdict == Verdict.PASS:
            return
        nodes = [summarize_node(case, node) for node in case.nodes] if isinstance(case, Case) else []
        finding = Finding(
            operator, verdict, 1, message=outcome.message, nodes=nodes, mismatch=outcome.mismatch
        )
        if verdict not in state.failing_verdicts:
            raise pytest.skip.Exception(
                f"{verdict}: {formatting.format_signature(finding)}", _use_item_location=True
            )
        signature, known = normalize_message(verdict, outcome.message), state.pipeline.known
        if isinstance(case, Case):
            entry = known.match(
                operator, verdict, signature, CaseFeatures(case, operator), compute_case_digest(case)
            )
        else:
            entry = known.match(operator, verdict, signature, ())
        if entry is not None:
            self._check_controls(entry, state)
            pytest.xfail(escape_line(entry.reason))
        lines = [
            f"{verdict}: {formatting.VERDICT_DESCRIPTIONS[verdict]}",
            *formatting.align_rows(formatting.list_details(finding)),
        ]
        pytest.fail("\n".join([*lines, escape_line(case.origin)]), pytrace=False)

    def _check_controls(self, entry: KnownFailure, state: _SessionState) -> None:
        if regressions := state.pipeline.check_known_failure(entry):
            lines = [
                formatting.format_headline(regressions[0]),
                *formatting.align_rows(formatting.list_details(regressions[0])),
            ]
            pytest.fail("\n".join(lines), pytrace=False)
