"""Distributes tasks over workers, with one supervising thread for each."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Self

from conformance.core.defaults import DEFAULT_TIMEOUT
from conformance.execution.worker import Worker
from conformance.targets.protocol import TargetInfo, TargetSpec

_TICK_SECONDS = 0.2


class WorkerPool:
    """A worker's process starts with its first task. `reference_worker` has no target, and gets no tasks."""

    def __init__(self, spec: TargetSpec, jobs: int, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.workers = [Worker(spec, timeout) for _ in range(min(jobs, spec.max_jobs or jobs))]
        self.reference_worker = Worker(None, timeout)
        self._all_workers = [*self.workers, self.reference_worker]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        if exception_type is not None:
            self._cancel_workers()
        with ThreadPoolExecutor(len(self._all_workers)) as threads:
            list(threads.map(Worker.close, self._all_workers))

    @property
    def info(self) -> TargetInfo:
        return next((worker for worker in self.workers if worker.start_count), self.workers[0]).info

    def add_worker(self, spec: TargetSpec, timeout: float) -> Worker:
        """A worker for another prepared target. It gets no tasks, and is cancelled and closed with the pool."""
        self._all_workers.append(worker := Worker(spec, timeout))
        return worker

    def run_tasks[Task](
        self,
        tasks: Iterable[Task],
        run_task: Callable[[Worker, Task], None],
        on_tick: Callable[[], None] = lambda: None,
    ) -> None:
        """Each idle worker takes the next task. An exception or Ctrl-C cancels all workers."""
        queue, lock = iter(tasks), threading.Lock()

        def drain_queue(worker: Worker) -> None:
            while True:
                with lock:
                    task = next(queue, None)
                if task is None:
                    return
                run_task(worker, task)

        with ThreadPoolExecutor(len(self.workers)) as threads:
            try:
                pending = {threads.submit(drain_queue, worker) for worker in self.workers}
                while pending:
                    done, pending = wait(pending, _TICK_SECONDS, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    on_tick()
            except BaseException:
                self._cancel_workers()
                raise

    def _cancel_workers(self) -> None:
        for worker in self._all_workers:
            worker.cancel()
