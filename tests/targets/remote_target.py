"""A target in a worker process. The test process may have loaded another build of Mesa, and two conflict."""

from functools import partial
from types import SimpleNamespace

from conformance.execution.worker import Worker

_sessions = []


def _load_session(case_executor, model, optimize):
    _sessions.append(case_executor.target.load(model, optimize=optimize))
    return len(_sessions) - 1, _sessions[-1].cpu_nodes


def _call_session_method(case_executor, index, method, *arguments):
    return getattr(_sessions[index], method)(*arguments)


def _run_batch(case_executor, requests):
    return case_executor.target.run_batch(requests)


def _return_exception(case_executor, function, *arguments):
    try:
        return function(case_executor, *arguments)
    except Exception as error:
        return error


class RemoteTarget:
    def __init__(self, spec):
        self._worker = Worker(spec)
        self.info, self.close = self._worker.info, self._worker.close

    def _call(self, *request):
        if isinstance(result := self._worker.call(_return_exception, *request), Exception):
            raise result
        return result

    def run_batch(self, requests):
        return self._call(_run_batch, requests)

    def load(self, model, *, optimize):
        index, cpu_nodes = self._call(_load_session, model, optimize)
        methods = {
            name: partial(self._call, _call_session_method, index, name)
            for name in ("run", "run_for_state", "end_profiling", "close")
        }
        return SimpleNamespace(cpu_nodes=cpu_nodes, **methods)
