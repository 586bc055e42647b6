"""Generates the mutants of a WGSL file. Ill-typed mutants are dropped later, when they fail to compile."""

import re
from collections.abc import Callable, Iterator

from benchmarks.mutation.mutants import Mutant

Rule = tuple[str, str | Callable[[re.Match[str]], str]]

# Comments, attributes, module-scope declarations and array lengths.
_EXCLUDED_PATTERN = re.compile(r"//.*|@\w+\(.*?\)|^(?:var|alias)\b.*|\bfn \w+|, \d+>", re.MULTILINE)


def _make_infix_rules(*pairs: str) -> list[Rule]:
    return [(f"(?<= ){re.escape(old)}(?= )", new) for old, new in map(str.split, pairs)]


def _make_call_rules(*pairs: str) -> list[Rule]:
    """The rules match builtins, and library functions such as `T_add`."""
    return [(rf"(?<![A-Za-z]){old}(?=\()", new) for old, new in map(str.split, pairs)]


def _mutate_float(match: re.Match[str]) -> str:
    value = float.fromhex(match[0].removesuffix("f")) if "x" in match[0] else float(match[0].rstrip("f"))
    return repr(float(f"{1.5 * value or 1:.9g}"))


def _round_accumulator(match: re.Match[str]) -> str:
    """Rounds an accumulator to the kernel's output element type after each update."""
    name, operator, value = match.groups()
    value = f"{name} {operator} ({value})" if operator else value
    generic = re.match(r"(T|Any)_", value)
    return f"{name} = {generic[1] if generic else 'f32'}_narrow({value}, p.narrow);"


_RULES: dict[str, list[Rule]] = {
    "bounds": [
        *_make_infix_rules("< <=", "<= <", "> >=", ">= >"),
        *_make_call_rules("min max", "max min"),
        (r" [-+] 1u?(?![\w.])", ""),
    ],
    "strides": [
        *_make_infix_rules("% /"),
        (r" \* p\.[\w.]+(?![\w.\[])", ""),
        (
            r"(?<=[\w\])])\.[xyzw]\b",
            lambda match: "." + {"x": "y", "y": "x", "z": "y", "w": "z"}[match[0][1]],
        ),
        (r"(?<=\w)\[([^\[\]]*[a-z][^\[\]]*)\]", r"[(\1) + 1]"),
    ],
    "signs": [
        *_make_infix_rules("+ -", "- +", "+= -=", "-= +="),
        (r"(?<=[ (])-(?=[\w(])", ""),
        (r"\babs(?=\()", ""),
    ],
    "operators": [
        *_make_infix_rules(
            "* +", "/ *", "&& ||", "|| &&", "== !=", "!= ==", "<< >>", ">> <<", "& |", "| &", "^ |"
        ),
        *_make_call_rules(
            "add sub", "sub add", "mul add", "div mul", "floor ceil", "ceil floor", "round floor"
        ),
        (r"[!~](?=[\w(])", ""),
    ],
    "constants": [
        (r"(?<![\w.])(?<![ep]-)(\d+)([ui]?)(?![\w.])", lambda match: f"{int(match[1]) + 1}{match[2]}"),
        (r"\b(0x[\da-f]+)([ui]?)\b", lambda match: f"{int(match[1], 16) + 1:#x}{match[2]}"),
        (r"\b(?:\d+\.\d+(?:e-?\d+)?|\d+e-?\d+|0x1p-?\d+)f?\b", _mutate_float),
    ],
    "barriers": [(r"\b\w+Barrier\(\);", "")],
    "float16": [
        (
            r"(?<![\w.])(?<!let )(?<!var )([\w.]+) (?:([-+*])|(?== [^;]*\b\1\b))= ([^;{]+);",
            _round_accumulator,
        ),
        (r"\bfma\([^;]*\)(?=;)", r"select(\g<0>, quantizeToF16(\g<0>), p.narrow != 0u)"),
    ],
}


def generate_shader_mutants(file: str, text: str) -> Iterator[Mutant]:
    code = _EXCLUDED_PATTERN.sub(lambda match: " " * len(match[0]), text)
    for kind, rules in _RULES.items():
        for pattern, edit in rules:
            for match in re.finditer(pattern, code):
                after = edit(match) if callable(edit) else match.expand(edit)
                line = code.count("\n", 0, match.start()) + 1
                lines = range(line, line + 1)
                yield Mutant.from_span(file, text, match.span(), after, kind, lines, lines)
