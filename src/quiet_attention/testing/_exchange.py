"""Cases as files, for programs in other languages. docs/conformance.md specifies the format.

Every later release must go on reading version 1.
"""

import json
import math
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from .._core import fields
from .._core.fields import OBJECT, TEXT, Field, list_of, one_of
from ._arguments import Array, AttentionArguments, as_grad_output
from ._case import (
    DTYPES,
    ELEMENT_LIMIT,
    FEATURES,
    OPERANDS,
    Case,
    arrays_of,
    check_size,
    differentiated_inputs,
    oracle_of,
)
from ._tolerances import Answer, Answers, compute_answers
from ._verdict import Verdict, compare

FORMAT = "quiet-attention-conformance"
VERSION = 1
MANIFEST = "manifest.json"

_MANIFEST_BYTES = 2**24
_HEADER_BYTES = 4096  # The most that an array's header may take. NumPy writes 128 for arrays like ours.

ArraySpecs = dict[str, tuple[tuple[int, ...], str]]  # Each array's shape, and "bool" or "float".
StoredCases = Mapping[Case, Callable[[], Answers]]  # Each case, and a function that reads its answers.


def _is_shape(sizes: Any) -> bool:
    is_list = isinstance(sizes, list) and all(type(size) is int and size >= 0 for size in sizes)
    return is_list and math.prod(max(size, 1) for size in sizes) <= ELEMENT_LIMIT


_MANIFEST_FIELDS = {"format": one_of(FORMAT), "version": one_of(VERSION), "cases": list_of(OBJECT)}
_CASE_FIELDS = {
    "id": Field("made of a-z, 0-9 and '-'", lambda x: TEXT.fits(x) and re.fullmatch("[a-z0-9-]{1,100}", x)),
    "op": one_of(*OPERANDS),
    "dtype": one_of(*DTYPES),
    "keywords": OBJECT,
    "inputs": OBJECT,
    "results": OBJECT,
}
_ARRAY_FIELDS = {
    "shape": Field(f"a list of sizes, with at most {ELEMENT_LIMIT} elements in all", _is_shape),
    "dtype": one_of("bool", "float32", "float64").optional(),
}


def write_cases(directory: Path, cases: list[Case]) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ValueError(f"{directory}: exists and is not an empty directory")
    directory.mkdir(parents=True, exist_ok=True)
    entries = [json.dumps(_write_case(directory, case), allow_nan=False) for case in cases]
    # The manifest is written last, so a directory that has one is complete. Each case takes one line.
    text = f'{{"format": "{FORMAT}", "version": {VERSION}, "cases": [\n' + ",\n".join(entries) + "\n]}\n"
    (directory / MANIFEST).write_text(text, encoding="utf-8")


def _write_case(directory: Path, case: Case) -> dict[str, Any]:
    inputs = arrays_of(case)
    keywords = {name: item for name, item in case.arguments.items() if name not in inputs}
    if case.grad_output is not None:
        inputs["grad_output"] = case.grad_output
    storage = np.float64 if case.dtype == "float64" else np.float32
    inputs = {name: array if array.dtype == bool else array.astype(storage) for name, array in inputs.items()}
    arrays: dict[str, Any] = dict(inputs)
    answers = compute_answers(case)
    for name, answer in answers.items():
        arrays |= {f"expected_{name}": answer.expected, f"tolerance_{name}": answer.tolerance}
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    np.savez(directory / f"{case.id}.npz", **arrays)
    return {
        "id": case.id,
        "op": case.op,
        "dtype": case.dtype,
        "keywords": keywords,
        "inputs": {name: {"shape": array.shape, "dtype": array.dtype.name} for name, array in inputs.items()},
        "results": {name: {"shape": answer.expected.shape} for name, answer in answers.items()},
    }


def read_cases(directory: Path) -> StoredCases:
    """Read the manifest. No array is read before it is needed."""
    path = directory / MANIFEST
    if not path.is_file():
        raise ValueError(f"{path}: no such file")
    if path.stat().st_size > _MANIFEST_BYTES:
        raise ValueError(f"{path}: larger than {_MANIFEST_BYTES} bytes")
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON; is it truncated? ({error})") from None
    if isinstance(manifest, dict) and manifest.get("format") == FORMAT and manifest.get("version") != VERSION:
        raise ValueError(f"{path}: has version {manifest.get('version')!r}, and this release reads {VERSION}")
    entries = fields.check(f"{path}: manifest", manifest, _MANIFEST_FIELDS)["cases"]
    cases = dict(_read_case(directory, f"{path}: cases[{i}]", entry) for i, entry in enumerate(entries))
    if len({case.id for case in cases}) < len(cases):
        raise ValueError(f"{path}: two cases have the same id")
    return cases


def compare_results(directory: Path, cases: StoredCases) -> dict[Case, Verdict]:
    """Compare the results that a program wrote into `directory` with the stored answers."""
    if not directory.is_dir():
        raise ValueError(f"{directory}: no such directory")
    verdicts, problems = {}, []
    for case, read_answers in cases.items():
        answers = read_answers()
        wanted = {name: (answer.expected.shape, "float") for name, answer in answers.items()}
        try:
            verdicts[case] = compare(case, answers, _read_arrays(directory / f"{case.id}.npz", wanted))
        except ValueError as error:
            problems.append(str(error))
    if problems:
        count = f"{len(problems)} of {len(cases)}"
        headline = f"the results of {count} cases cannot be read (--skip leaves cases out)"
        raise ValueError("\n  ".join([headline, *problems[:10], *(["..."] if problems[10:] else [])]))
    return verdicts


def _read_case(directory: Path, where: str, entry: dict[str, Any]) -> tuple[Case, Callable[[], Answers]]:
    """`where` names the manifest's entry in errors."""
    fields.check(where, entry, _CASE_FIELDS)
    op, path = entry["op"], directory / f"{entry['id']}.npz"
    input_fields = dict.fromkeys(OPERANDS[op], OBJECT)
    input_fields |= dict.fromkeys(("attn_mask", "sink", "grad_output"), OBJECT.optional())
    inputs = _array_specs(f"{where}.inputs", fields.check(f"{where}.inputs", entry["inputs"], input_fields))
    results = _array_specs(f"{where}.results", entry["results"])
    if unknown := [name for name in entry["keywords"] if name in input_fields or name not in FEATURES[op]]:
        raise fields.damaged(f"{where}.keywords", f"holds unknown arguments {unknown}")
    keywords = {name: tuple(x) if isinstance(x, list) else x for name, x in entry["keywords"].items()}
    if op == "attention":
        _check_shapes(where, *(inputs[name][0] for name in OPERANDS[op]))

    def read_inputs() -> tuple[dict[str, Any], Array | None]:
        arrays = _read_arrays(path, inputs)
        grad_output = arrays.pop("grad_output", None)
        return arrays | keywords, grad_output

    def read_answers() -> Answers:
        arguments = case.arguments
        try:  # The reference checks the arguments, and knows the shapes of their results.
            shapes = (AttentionArguments(**arguments) if op == "attention" else oracle_of(case)).shapes
            if case.grad_output is not None:
                as_grad_output(case.grad_output, shapes["output"])
        except (OverflowError, TypeError, ValueError) as error:
            raise fields.damaged(where, f"is not a valid call: {error}") from None
        needed = {"output": shapes["output"]} | {f"grad_{x}": shapes[x] for x in differentiated_inputs(case)}
        if needed != {name: shape for name, (shape, _) in results.items()}:
            raise fields.damaged(f"{where}.results", f"must have the shapes {needed}")
        wanted = {f"{part}_{name}": spec for name, spec in results.items() for part in Answer._fields}
        arrays = _read_arrays(path, wanted)
        answers = {name: Answer(arrays[f"expected_{name}"], arrays[f"tolerance_{name}"]) for name in needed}
        if not all((answer.tolerance >= 0).all() for answer in answers.values()):
            raise ValueError(f"{path}: a tolerance is negative or NaN")
        return answers

    features = frozenset({*inputs, *keywords} & set(FEATURES[op]))
    mask_grad = "grad_attn_mask" in results
    case = Case(entry["id"], op, entry["dtype"], features, read_inputs, _mask_grad=mask_grad)
    return case, read_answers


def _check_shapes(where: str, query: Any, key: Any, value: Any) -> None:
    four_dimensions = len(query) == len(key) == len(value) == 4
    if not (four_dimensions and key[:3] == value[:3] and key[0] == query[0] and key[1] <= query[1]):
        expected = "query (B, H, L, D), and key and value (B, Hkv, S, D)"
        raise fields.damaged(where, f"must have {expected}, got {query}, {key} and {value}")
    check_size(f"{where}: the shape", (*query[:2], key[1], query[2], key[2], max(query[3], value[3])))


def _array_specs(where: str, declared: dict[str, Any]) -> ArraySpecs:
    specs = {}
    for name, array in declared.items():
        fields.check(f"{where}.{name}", array, _ARRAY_FIELDS)
        is_bool = name == "attn_mask" and array.get("dtype") == "bool"
        specs[name] = (tuple(array["shape"]), "bool" if is_bool else "float")
    return specs


def _read_arrays(path: Path, wanted: ArraySpecs) -> dict[str, Array]:
    """Read the wanted arrays as bool or float64. Every error names the file."""
    if not path.is_file():
        raise ValueError(f"{path}: no such file")
    try:
        with zipfile.ZipFile(path) as archive:
            return {name: _read_array(archive, name, *spec) for name, spec in wanted.items()}
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except Exception as error:  # zipfile and zlib raise many different types.
        raise ValueError(f"{path}: not a readable .npz file; is it truncated? ({error})") from error


def _read_array(archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], kind: str) -> Array:
    members = archive.namelist()
    # numpy.load also accepts a member without the extension.
    member = next((member for member in (f"{name}.npy", name) if member in members), None)
    if member is None:
        raise ValueError(f"no array named {name!r}; the file holds {members[:10]}")
    info = archive.getinfo(member)
    # With these two methods zipfile never unpacks more than the size that the archive states.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"array {name!r} must be stored or deflated, as numpy.savez and savez_compressed do")
    if info.file_size > 8 * math.prod(shape) + _HEADER_BYTES:
        raise ValueError(f"array {name!r} takes {info.file_size} bytes, too many for its shape {shape}")
    with archive.open(member) as stream:
        array = npy.read_array(stream, allow_pickle=False)
        if stream.read(1):
            raise ValueError(f"array {name!r} has more data than its shape holds")
    if array.shape != shape:
        raise ValueError(f"array {name!r} has shape {array.shape}, and its case needs {shape}")
    if array.dtype.kind != kind[0] or array.dtype.itemsize > 8:
        allowed = "bool" if kind == "bool" else "float16, float32 or float64"
        raise ValueError(f"array {name!r} has dtype {array.dtype}, and must be {allowed}")
    return array.astype(bool if kind == "bool" else np.float64, copy=False)
