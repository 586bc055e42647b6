"""Generates the mutants of a launch-code module, excluding input validation and error messages."""

import ast
import copy
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from benchmarks.mutation.mutants import Mutant

_OPERATORS: dict[type, list[tuple[str, type]]] = {
    ast.Lt: [("bounds", ast.LtE)],
    ast.LtE: [("bounds", ast.Lt)],
    ast.Gt: [("bounds", ast.GtE)],
    ast.GtE: [("bounds", ast.Gt)],
    ast.Mod: [("strides", ast.FloorDiv)],
    ast.FloorDiv: [("strides", ast.Mod), ("operators", ast.Mult)],
    ast.Add: [("signs", ast.Sub)],
    ast.Sub: [("signs", ast.Add)],
    ast.Mult: [("operators", ast.Add)],
    ast.Div: [("operators", ast.Mult)],
    ast.LShift: [("operators", ast.RShift)],
    ast.RShift: [("operators", ast.LShift)],
    ast.Eq: [("operators", ast.NotEq)],
    ast.NotEq: [("operators", ast.Eq)],
    ast.And: [("operators", ast.Or)],
    ast.Or: [("operators", ast.And)],
}


def _replace_fields(node: ast.AST, **fields: Any) -> ast.AST:
    edited = copy.copy(node)
    vars(edited).update(fields)
    return edited


def _generate_edits(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Yields (mutation kind, replacement node) for each mutation that applies to `node`."""
    match node:
        case ast.BinOp(op=op) | ast.BoolOp(op=op) | ast.AugAssign(op=op):
            yield from ((kind, _replace_fields(node, op=new())) for kind, new in _OPERATORS.get(type(op), ()))
        case ast.Compare(ops=[op]):
            yield from (
                (kind, _replace_fields(node, ops=[new()])) for kind, new in _OPERATORS.get(type(op), ())
            )
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub(), ast.Constant(1)):
            yield "bounds", left
        case ast.BinOp(left, ast.Mult()):
            yield "strides", left
        case ast.UnaryOp(ast.USub(), operand) | ast.Call(ast.Name("abs"), [operand]):
            yield "signs", operand
        case ast.UnaryOp(ast.Not(), operand):
            yield "operators", operand
        case ast.Name("min" | "max" as name):
            yield "bounds", ast.Name("max" if name == "min" else "min")
        case ast.Call(ast.Name("range"), [stop]):
            yield "bounds", _replace_fields(node, args=[ast.BinOp(stop, ast.Sub(), ast.Constant(1))])
        case ast.Call(ast.Name("reversed"), [operand]):
            yield "strides", operand
        case ast.Call(ast.Attribute(attr="permute" | "reshape"), [*others, second_last, last]):
            yield "strides", _replace_fields(node, args=[*others, last, second_last])
        case ast.Attribute(attr="strides", ctx=ast.Load()):
            yield "strides", _replace_fields(node, attr="shape")
        case ast.Call(ast.Attribute(operand, "widen")):
            yield "float16", operand
        case ast.Constant(bool(value)):
            yield "constants", ast.Constant(not value)
        case ast.Constant(int(value)):
            yield "constants", ast.Constant(value + 1)
        case ast.Constant(float(value)):
            yield "constants", ast.Constant(1.5 * value or 1.0)


def _is_validation(node: ast.AST) -> bool:
    match node:
        case ast.Raise() | ast.Assert() | ast.JoinedStr():
            return True
        case ast.If(body=body, orelse=[]) | ast.For(body=body) | ast.FunctionDef(body=body):
            return all(_is_validation(part) or _is_docstring(part) for part in body)
        case ast.Expr(ast.Call(ast.Name(name))):
            return name.lstrip("_").startswith(("check", "refuse"))
    return False


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _walk_mutable_nodes(
    node: ast.AST, ancestors: tuple[Any, ...] = ()
) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yields each node outside validation code with its ancestors, outermost first."""
    if _is_validation(node):
        return
    yield node, ancestors
    for field, value in ast.iter_fields(node):
        is_validation_test = (
            field == "test" and isinstance(node, ast.If) and all(map(_is_validation, node.body))
        )
        if field not in ("annotation", "returns", "decorator_list") and not is_validation_test:
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _walk_mutable_nodes(child, (*ancestors, node))


def _get_loaded_names(nodes: Iterator[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _is_validation_input(statement: ast.AST, enclosing_node: ast.AST) -> bool:
    """Whether `statement` assigns a name that only validation code reads, such as a limit."""
    match statement:
        case ast.Assign([ast.Name(name)]):
            return name in _get_loaded_names(ast.walk(enclosing_node)) - _get_loaded_names(
                node for node, _ in _walk_mutable_nodes(enclosing_node)
            )
    return False


def _get_lines(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)


def generate_python_mutants(file: str, text: str) -> Iterator[Mutant]:
    tree, lines = ast.parse(text), text.splitlines(keepends=True)
    starts, all_lines = [0, *accumulate(map(len, lines))], range(1, len(lines) + 1)
    skipped: dict[ast.AST, bool] = {}

    def get_offset(line: int, byte: int) -> int:
        return starts[line - 1] + len(lines[line - 1].encode()[:byte].decode())

    for node, ancestors in _walk_mutable_nodes(tree):
        for kind, edited in _generate_edits(node):
            statement = next(part for part in (node, *ancestors[::-1]) if isinstance(part, ast.stmt))
            function = next((part for part in ancestors if isinstance(part, ast.FunctionDef)), None)
            if statement not in skipped:
                skipped[statement] = _is_validation_input(statement, function or tree)
            if skipped[statement]:
                continue
            # Module-level and cached code can affect a case that does not execute it.
            runs_once = function is None or any(
                "cache" in ast.unparse(each) for each in function.decorator_list
            )
            function_lines, statement_lines = (
                (all_lines, all_lines) if runs_once else (_get_lines(function), _get_lines(statement))
            )
            span = get_offset(node.lineno, node.col_offset), get_offset(node.end_lineno, node.end_col_offset)
            after = ast.unparse(edited)
            if isinstance(edited, ast.BinOp | ast.BoolOp | ast.Compare | ast.IfExp | ast.UnaryOp):
                after = f"({after})"
            yield Mutant.from_span(file, text, span, after, kind, function_lines, statement_lines)
