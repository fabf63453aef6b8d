"""The source text of a Python function, verified against the code that runs."""

import ast
import dis
import inspect
import textwrap
import warnings
from collections.abc import Iterator
from types import CodeType

# The bytecode instructions that a comparison of two code objects skips. They depend on line breaks,
# or on how much of a file was compiled at once: a notebook compiles each statement separately.
_IGNORED_INSTRUCTIONS = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}


class SourceUnavailableError(Exception):
    """The source of a function cannot be shown. The message gives the reason."""


def iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and the code of every function and class that is defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code_objects(constant)


def read_function_source(code: CodeType) -> str:
    """Return the definition in the current source file that compiles to `code`.

    `inspect.getsource` would return whatever is now at the function's old line number.
    """
    file_text = _read_file_text(code)
    try:
        with warnings.catch_warnings(action="ignore"):
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            module_code = compile(file_text, code.co_filename, "exec", flags, dont_inherit=True)
        candidates = [
            candidate
            for candidate in iterate_code_objects(module_code)
            if candidate.co_qualname == code.co_qualname
            and _list_instructions(candidate) == _list_instructions(code)
        ]
    except SyntaxError:
        candidates = []
    if not candidates:
        raise SourceUnavailableError("its file has changed since the function was defined")
    match = min(candidates, key=lambda other: abs(other.co_firstlineno - code.co_firstlineno))
    if code.co_name == "<lambda>":
        return _extract_lambda(file_text, match)
    lines = file_text.splitlines(keepends=True)[match.co_firstlineno - 1 :]
    return textwrap.dedent("".join(inspect.getblock(lines))).rstrip()


def _read_file_text(code: CodeType) -> str:
    try:
        lines, _ = inspect.findsource(code)
    except OSError:
        raise SourceUnavailableError("Python has no source text for it") from None
    return "".join(lines)


def _list_instructions(code: CodeType) -> list[tuple[str, str]]:
    """Return the operations of `code` and of its inner functions, without their positions."""
    instructions = [("arguments", repr(code.co_varnames))]
    for inner_code in iterate_code_objects(code):
        for instruction in dis.get_instructions(inner_code):
            if instruction.opname in _IGNORED_INSTRUCTIONS:
                continue
            is_jump = instruction.jump_target is not None
            has_position = is_jump or isinstance(instruction.argval, CodeType)
            argument = "" if has_position else repr(instruction.argval)
            instructions.append((instruction.opname, argument))
    return instructions


def _extract_lambda(file_text: str, code: CodeType) -> str:
    """Return the text of the innermost lambda whose body contains all of `code`."""
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column  # The instructions that have no source text end at column 0.
    ]
    texts = [
        ast.get_source_segment(file_text, node) or ""
        for node in ast.walk(ast.parse(file_text))
        if isinstance(node, ast.Lambda)
        and node.lineno == code.co_firstlineno
        and all(
            (node.body.lineno, node.body.col_offset) <= start
            and end <= (node.body.end_lineno, node.body.end_col_offset)
            for start, end in spans
        )
    ]
    if not texts:
        raise SourceUnavailableError("its lambda expression was not found")
    return min(texts, key=len)
