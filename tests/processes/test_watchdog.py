import pytest

from conformance.processes.watchdog import Watchdog

TIMEOUT = 30


def find_hang_time(core_share, busy_seconds=float("inf"), queued_share=0):
    """Polls a simulated process that uses `core_share` of a core for `busy_seconds`, and then blocks."""
    elapsed = 0
    watchdog = Watchdog(lambda: core_share * min(elapsed, busy_seconds), lambda: queued_share * elapsed)
    while not watchdog.is_hung(elapsed, TIMEOUT):
        elapsed += 0.25
    return elapsed


@pytest.mark.parametrize("core_share", [0, 0.01])
def test_a_blocked_or_polling_process_is_hung_at_the_timeout(core_share):
    assert find_hang_time(core_share) == TIMEOUT


@pytest.mark.parametrize("core_share", [0.1, 0.5, 1, 2])
def test_a_43_second_compilation_is_not_a_hang(core_share):
    assert find_hang_time(core_share) > 43


def test_a_process_that_waits_for_a_core_is_not_idle():
    assert find_hang_time(0.01, queued_share=0.99) > 9 * TIMEOUT


def test_a_process_that_blocks_after_working_is_hung_soon_after():
    assert 43 < find_hang_time(1, busy_seconds=43) <= 48


@pytest.mark.parametrize(("core_share", "limit"), [(1, 4 * TIMEOUT), (0.1, 10 * TIMEOUT + 1)])
def test_an_infinite_loop_is_a_hang(core_share, limit):
    assert find_hang_time(core_share) <= limit
