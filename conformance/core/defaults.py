"""Option defaults that several commands share."""

from pathlib import Path

DEFAULT_OUTPUT_DIRECTORY = Path("reports/latest")


DEFAULT_TIMEOUT = 30.0
