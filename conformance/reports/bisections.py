"""Results of `conformance bisect`, cached by case digest for `case export --format issue`."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from conformance.casefile import compute_case_digest
from conformance.core.atomic import write_atomically
from conformance.core.case import Case
from conformance.core.errors import UserError
from conformance.targets import split_name
from conformance.targets.environment import get_cache_directory


@dataclass(frozen=True)
class Bisection:
    """Two adjacent versions. `good_version` is the later one if `is_fix` is true."""

    good_version: str
    bad_version: str
    is_fix: bool = False


def save_bisection(case: Case, target_name: str, bisection: Bisection) -> None:
    with suppress(OSError, UserError):  # a read-only cache must not fail the bisection
        write_atomically(_get_path(case, target_name), msgspec.json.encode(bisection))


def load_bisection(case: Case, target_name: str) -> Bisection | None:
    with suppress(OSError, UserError, msgspec.DecodeError):
        return msgspec.json.decode(_get_path(case, target_name).read_bytes(), type=Bisection)
    return None


def _get_path(case: Case, target_name: str) -> Path:
    return (
        get_cache_directory("bisections") / f"{split_name(target_name)[0]}-{compute_case_digest(case)}.json"
    )
