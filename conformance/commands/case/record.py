"""`conformance case record`: stores the reference outputs that a file lacks."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from conformance.casefile.definitions import MAX_FILE_BYTES
from conformance.casefile.editing import Editor
from conformance.casefile.errors import JsonPath
from conformance.casefile.files import find_case_files, replace_file
from conformance.casefile.reader import CaseFile
from conformance.casefile.writer import Writer
from conformance.commands.case.check import open_case_file, print_diagnostic
from conformance.commands.case.reference_outputs import ReferenceWorker
from conformance.core.case import Case
from conformance.core.dtypes import Array
from conformance.core.text import format_count


def record_outputs(paths: Iterable[Path], *, overwrite: bool = False) -> int:
    """A case that cannot be recorded is left unchanged and sets exit code 2; the others are recorded."""
    with ReferenceWorker() as worker:
        results = [_record_file(path, worker, overwrite) for path in find_case_files(paths)]
    return 0 if all(results) else 2


def _record_file(path: Path, worker: ReferenceWorker, overwrite: bool) -> bool:
    file = open_case_file(path)
    if file is None:
        return False
    editor, writer, recorded_count = Editor(file.source), Writer(path), 0
    is_complete = all(entry.case is not None for entry in file.entries)
    pending = [
        (entry.json_path, case)
        for entry in file.entries
        if (case := entry.case) and (overwrite or not case.expected.keys() >= set(case.outputs))
    ]
    results = worker.iter_outputs([replace(case, expected={}) if overwrite else case for _, case in pending])
    for (json_path, case), result in zip(pending, results, strict=True):
        if isinstance(result, str) or result.disagreement:
            reason = result if isinstance(result, str) else f"the references disagree: {result.disagreement}"
            print_diagnostic(case.origin, f"not recorded: {reason}")
            is_complete = False
            continue
        if result.warning:
            print_diagnostic(case.origin, f"note: {result.warning}")
        if outputs := _select_new_outputs(case, result.outputs, overwrite):
            _insert_outputs(editor, writer, json_path, case, outputs)
            recorded_count += len(outputs)
    if recorded_count and (error := _save_file(file, editor.apply_edits(), writer)):
        print_diagnostic(path, f"not recorded: {error}")
        return False
    print_diagnostic(
        path, f"recorded {format_count(recorded_count, 'output')}" if recorded_count else "unchanged"
    )
    return is_complete


def _select_new_outputs(case: Case, outputs: Mapping[str, Array], overwrite: bool) -> dict[str, Array]:
    stored = case.expected
    return {
        name: tensor
        for name, tensor in outputs.items()
        if name not in stored or (overwrite and _get_bit_pattern(tensor) != _get_bit_pattern(stored[name]))
    }


def _get_bit_pattern(tensor: Array) -> object:
    return tensor.dtype, tensor.shape, tensor.tobytes()


def _insert_outputs(
    editor: Editor, writer: Writer, json_path: JsonPath, case: Case, outputs: Mapping[str, Array]
) -> None:
    by_name = "nodes" in editor.get_value(json_path[:1])
    tensors = {name: writer.serialize_tensor(tensor) for name, tensor in outputs.items()}
    stored_outputs = editor.get_value(json_path).get("outputs")
    if not stored_outputs:
        items = [({"name": name} if by_name else {}) | tensor for name, tensor in tensors.items()]
        return editor.update(json_path, {"outputs": items})
    for index, name in enumerate(case.outputs if by_name else case.nodes[0].outputs):
        if name not in tensors:
            continue
        old, new, output_path = stored_outputs[index], tensors[name], (*json_path, "outputs", index)
        if old.keys() & {"data", "file", "seed"} <= new.keys():
            editor.update(output_path, new)
        else:
            editor.replace(output_path, ({"name": old["name"]} if "name" in old else {}) | new)


def _save_file(file: CaseFile, text: str, writer: Writer) -> str | None:
    """Returns the reason if the file could not be saved."""
    path, content = file.path, text.encode()
    if len(content) > MAX_FILE_BYTES:
        return f"the file would exceed the limit of {MAX_FILE_BYTES >> 20} MiB"
    if not os.access(path, os.W_OK):
        return "the file is read-only"
    if path.read_bytes() != file.source.text.encode():
        return "the file was modified during recording; run the command again"
    try:
        writer.save_arrays()
        replace_file(path, content)
    except OSError as error:
        return error.strerror
    return None
