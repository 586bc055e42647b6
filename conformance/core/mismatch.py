"""Where and how an output differs from the reference."""

from dataclasses import dataclass

# NaN and the infinities are the strings "NaN", "Infinity" and "-Infinity", as in case files.
Number = int | float | str


@dataclass(frozen=True)
class Picture:
    """A window around the worst element. The output is viewed as a matrix with rows along its last axis."""

    first_row: int
    first_column: int
    got: list[list[Number]]
    wanted: list[list[Number]]
    wrong: list[list[bool]]


@dataclass(frozen=True)
class Mismatch:
    """The fields from `index` to `excess` describe the worst element. Field names are keys of report.json."""

    output: str
    shape: list[int]
    index: list[int]
    got: Number
    wanted: Number
    allowed: Number
    excess: Number  # the error as a multiple of `allowed`
    wrong: int  # the number of mismatched elements
    pattern: str  # "the last 3", "one row", "all zeros"
    picture: Picture

    @property
    def is_finite(self) -> bool:
        return not isinstance(self.got, str)


EVERY_ELEMENT = "every element"
