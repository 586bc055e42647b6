"""Case files: ONNX Runtime's JSONC format for operator tests, extended to hold any `Case`."""

from conformance.casefile.files import BUNDLED_CASES_DIRECTORY, find_case_files
from conformance.casefile.identity import compute_case_digest
from conformance.casefile.reader import Problem, parse_inline_case, read_cases
from conformance.casefile.validity import validate_case
from conformance.casefile.writer import dump_case, dump_inline_case, serialize_case_files, write_case

__all__ = [
    "BUNDLED_CASES_DIRECTORY",
    "Problem",
    "compute_case_digest",
    "dump_case",
    "dump_inline_case",
    "find_case_files",
    "parse_inline_case",
    "read_cases",
    "serialize_case_files",
    "validate_case",
    "write_case",
]
