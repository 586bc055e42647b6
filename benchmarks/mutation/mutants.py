"""The `Mutant` record, and stratified sampling of mutants."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from itertools import zip_longest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KINDS = ("bounds", "strides", "signs", "operators", "constants", "barriers", "float16")
_RARE_KINDS = ("barriers", "float16")  # the others have one stratum in shaders and one in Python
# The modules outside ops/ that plan dispatches or compute strides.
_PLANNER_MODULES = "fusion launch layout tensor"


def list_shader_files() -> list[Path]:
    return sorted((ROOT / "shaders").rglob("*.wgsl"))


def list_launch_files() -> list[Path]:
    package = ROOT / "runtime" / "onnx_wgsl"
    return sorted([*package.glob("*/*.py"), *(package / f"{name}.py" for name in _PLANNER_MODULES.split())])


def get_relative_path(path: Path) -> str:
    return path.relative_to(ROOT).as_posix()


def _hash_parts(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=4).hexdigest()


@dataclass(frozen=True)
class Mutant:
    id: str  # hashes the file name, line text and edit, so changes to other lines keep it
    kind: str
    file: str
    line: int
    span: tuple[int, int]  # character offsets in the file
    before: str
    after: str
    function_lines: range  # an operator that covers one of these lines is affected
    statement_lines: range  # a case that covers none of these lines cannot change

    @classmethod
    def from_span(
        cls,
        file: str,
        text: str,
        span: tuple[int, int],
        after: str,
        kind: str,
        function_lines: range,
        statement_lines: range,
    ) -> "Mutant":
        start, end = span
        line_start = text.rfind("\n", 0, start) + 1
        line = text[line_start : text.index("\n", start) + 1]
        duplicate_count, before = text.count(line, 0, line_start), text[start:end]
        name = _hash_parts(
            file, line.strip(), duplicate_count, text[line_start:start].lstrip(), before, after
        )
        return cls(
            name,
            kind,
            file,
            text.count("\n", 0, start) + 1,
            span,
            before,
            after,
            function_lines,
            statement_lines,
        )

    @property
    def is_in_shader(self) -> bool:
        return self.file.endswith(".wgsl")

    @property
    def edit(self) -> str:
        return " → ".join(f"`{' '.join(text.split()) or ' '}`" for text in (self.before, self.after))

    def read_source(self) -> str:
        """Returns the file's source with the edit applied."""
        original = (ROOT / self.file).read_text("utf-8")
        return original[: self.span[0]] + self.after + original[self.span[1] :]


def sample_mutants(mutants: Iterable[Mutant], seed: int, count: int) -> list[Mutant]:
    """Draws from the strata round-robin. Within a stratum, mutants are ordered by a seeded hash."""
    strata = defaultdict(list)
    for mutant in sorted(mutants, key=lambda mutant: _hash_parts(seed, mutant.id)):
        strata[mutant.kind, mutant.is_in_shader or mutant.kind in _RARE_KINDS].append(mutant)
    rounds = zip_longest(*(strata[key] for key in sorted(strata)))
    return [mutant for entries in rounds for mutant in entries if mutant][:count]
