"""Export and check, used as a program in another language would: through the files alone."""

import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from quiet_attention.testing import ConformanceError, check_attention
from quiet_attention.testing.__main__ import main
from tests.support import right_kernels as right
from tests.support import wrong_kernels as wrong

# Written by the first release. Never regenerate it: users hold exports like it.
VERSION_1 = Path(__file__).parent / "export_v1"
ONE_KEY = "attention-float32-one-key.npz"


def write_results(cases, results, attention=right.online, softmax1=right.SOFTMAX1["shifted"]):
    results.mkdir(exist_ok=True)
    for case in json.loads((cases / "manifest.json").read_text())["cases"]:
        with np.load(cases / f"{case['id']}.npz") as arrays:
            inputs = {name: torch.from_numpy(arrays[name]) for name in case["inputs"]}
        for name, tensor in inputs.items():
            assert list(tensor.shape) == case["inputs"][name]["shape"]
            if tensor.is_floating_point():
                inputs[name] = tensor.to(getattr(torch, case["dtype"]))
                assert torch.equal(
                    inputs[name].to(tensor.dtype).nan_to_num(posinf=1, neginf=-1),
                    tensor.nan_to_num(posinf=1, neginf=-1),
                )
                inputs[name].requires_grad_(f"grad_{name}" in case["results"])
        grad_output, keywords = inputs.pop("grad_output", None), case["keywords"]
        if "dtype" in keywords:
            keywords["dtype"] = getattr(torch, keywords["dtype"])
        output = (attention if case["op"] == "attention" else softmax1)(**inputs, **keywords)
        if grad_output is not None and output.requires_grad:
            output.backward(grad_output)
        found = {"output": output.detach()}
        found |= {f"grad_{n}": torch.zeros_like(t) if t.grad is None else t.grad for n, t in inputs.items()}
        np.savez(results / f"{case['id']}.npz", **{n: found[n].double().numpy() for n in case["results"]})


@pytest.fixture
def cli(capsys):
    def cli(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return cli


@pytest.fixture
def folders(tmp_path):
    cases = shutil.copytree(VERSION_1, tmp_path / "cases")
    write_results(cases, tmp_path / "results")
    return cases, tmp_path / "results"


@pytest.mark.slow
def test_a_right_program_passes_a_whole_export(cli, tmp_path):
    options = ["--dtypes", "bfloat16", "float64", "--mask-grad", "--value-dims", 3]
    skipped = ["*-sinks", "*-with-*", "*-tiled-*"]
    status, text = cli("export", tmp_path / "cases", *options, "--skip", *skipped)
    count = len(list((tmp_path / "cases").glob("*.npz")))
    assert (status, text) == (0, f"wrote {count} cases to {tmp_path / 'cases'}\n")
    write_results(tmp_path / "cases", tmp_path / "results")
    status, text = cli("check", tmp_path / "cases", tmp_path / "results")
    assert status == 0
    assert text.startswith(f"{count} cases passed")


@pytest.mark.parametrize(("name", "only"), [("detached-lse", "*-sink"), ("wider-window", "*-window-[bco]*")])
def test_files_get_the_same_diagnosis_as_a_function(cli, tmp_path, name, only):
    fault, fn, _ = wrong.ATTENTION[name]
    cli("export", tmp_path / "my cases", "--op", "attention", "--dtypes", "float32", "--only", only)
    write_results(tmp_path / "my cases", tmp_path / "results", fn)
    status, text = cli("check", tmp_path / "my cases", tmp_path / "results")
    with pytest.raises(ConformanceError) as caught:
        check_attention(fn, dtypes=["float32"], sink_types=["tensor"], only=only)
    assert status == 1
    assert f"1. [{fault}]" in text
    # Only a function can be asked for its weights.
    assert text.split("rerun")[0].rstrip() == re.split("rerun|its weights", str(caught.value))[0].rstrip()

    rerun = shlex.split(text.split("rerun: ")[1].splitlines()[0])
    status, text = cli(*rerun[3:])
    assert (status, text[:19]) == (1, "1 of 1 cases failed")


def test_export_keeps_to_its_options(cli, tmp_path):
    options = ["--features", "is_causal", "--no-backward", "--head-dims", 8, "--dtypes", "bfloat16"]
    cli("export", tmp_path, "--op", "attention", *options, "--skip", "*-empty-*", "*x*")
    cases = json.loads((tmp_path / "manifest.json").read_text())["cases"]
    assert {name for case in cases for name in case["keywords"]} == {"is_causal"}
    assert {name for case in cases for name in case["inputs"]} == {"query", "key", "value"}
    assert {name for case in cases for name in case["results"]} == {"output"}
    assert {(case["dtype"], case["inputs"]["key"]["shape"][3]) for case in cases} == {("bfloat16", 8)}
    assert all(0 not in case["inputs"]["key"]["shape"] for case in cases)


def test_export_takes_shapes(cli, tmp_path):
    cases, results = tmp_path / "cases", tmp_path / "results"
    assert cli("export", cases, "--shapes", "2,4,2,3,70,8", "1x1x1x9x9x4", "--dtypes", "float16")[0] == 0
    entries = json.loads((cases / "manifest.json").read_text())["cases"]
    assert [entry["inputs"]["key"]["shape"] for entry in entries] == [[2, 2, 70, 8]] * 3 + [[1, 1, 9, 4]] * 3
    write_results(cases, results)
    assert cli("check", cases, results)[0] == 0
    write_results(cases, results, wrong.ATTENTION["dropped"].fn)
    assert "1. [sink-dropped]" in cli("check", cases, results)[1]


def test_the_cases_of_version_1_keep_their_ids_inputs_and_answers(cli, tmp_path):
    names = [path.stem for path in VERSION_1.glob("*.npz")]
    cli("export", tmp_path, "--dtypes", "float16", "bfloat16", "float32", "float64", "--only", *names)
    for name in names:
        with np.load(VERSION_1 / f"{name}.npz") as old, np.load(tmp_path / f"{name}.npz") as new:
            for array in old:
                np.testing.assert_allclose(new[array], old[array], rtol=1e-9, err_msg=f"{name} {array}")


def test_export_refuses_bad_requests(cli, tmp_path):
    (tmp_path / "mine.txt").write_text("keep")
    assert cli("export", tmp_path) == (2, f"error: {tmp_path}: exists and is not an empty directory\n")
    assert "nothing would be checked" in cli("export", tmp_path / "new", "--only", "none")[1]
    assert (
        "softmax1 has no window"
        in cli("export", tmp_path / "new", "--op", "softmax1", "--features", "window")[1]
    )
    assert "at most 1024, got [64128]" in cli("export", tmp_path / "new", "--head-dims", 64128)[1]
    assert "more than" in cli("export", tmp_path / "new", "--shapes", "64,64,64,9999,9999,128")[1]
    assert list(tmp_path.iterdir()) == [tmp_path / "mine.txt"]


@pytest.mark.slow
def test_version_1_still_opens_from_the_command_line(cli, tmp_path):
    write_results(VERSION_1, tmp_path)
    status, text = cli("check", VERSION_1, tmp_path)
    assert (status, text[:14]) == (0, "9 cases passed")

    write_results(VERSION_1, tmp_path, wrong.ATTENTION["twice"].fn)
    command = [sys.executable, "-m", "quiet_attention.testing", "check", VERSION_1, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "1. [sink-counted-twice]" in result.stdout


def test_results_may_be_compressed_narrow_big_endian_or_column_major(cli, folders):
    for path in folders[1].glob("*-float32-*"):
        with np.load(path) as arrays:
            changed = {name: np.array(array, ">f4", order="F") for name, array in arrays.items()}
        np.savez_compressed(path, **changed)
    assert cli("check", *folders)[0] == 0


def rewrite(path, **changes):
    with np.load(path) as arrays:
        kept = {name: array for name, array in (dict(arrays) | changes).items() if array is not None}
    np.savez(path, **kept)


def write_output(path, shape, data, compression=zipfile.ZIP_STORED):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("output.npy", header.getvalue() + data)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (Path.unlink, "no such file"),
        (lambda path: path.write_bytes(b""), "not a readable .npz file"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "is it truncated?"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"NUMPY", b"OTHER")), "not a readable"),
        (lambda path: rewrite(path, grad_key=None), "no array named 'grad_key'"),
        (lambda path: rewrite(path, output=np.ones(4)), "has shape (4,), and its case needs (1, 1, 1, 4)"),
        (lambda path: rewrite(path, output=np.ones((1, 1, 1, 4), np.uint16)), "has dtype uint16"),
        (lambda path: write_output(path, (10**15,), b""), "not a readable .npz file"),
        (lambda path: write_output(path, (1, 1, 1, 4), bytes(31)), "EOF"),
        (lambda path: write_output(path, (1, 1, 1, 4), bytes(33)), "more data than its shape holds"),
        (
            lambda path: write_output(path, (10**6,), bytes(8 * 10**6), zipfile.ZIP_DEFLATED),
            "too many for its",
        ),
        (lambda path: write_output(path, (1, 1, 1, 4), bytes(32), zipfile.ZIP_BZIP2), "stored or deflated"),
    ],
)
def test_an_unusable_result_is_named(cli, folders, damage, words):
    damage(folders[1] / ONE_KEY)
    status, text = cli("check", *folders)
    assert status == 2
    assert f"{folders[1] / ONE_KEY}: " in text
    assert words in text
    assert cli("check", *folders, "--skip", "*-one-key")[0] == 0


class LeavesATrace:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled(cli, folders, tmp_path):
    rewrite(folders[1] / ONE_KEY, output=np.full((1, 1, 1, 4), LeavesATrace(tmp_path / "trace")))
    status, text = cli("check", *folders)
    assert status == 2
    assert "Object arrays cannot be loaded" in text
    assert not (tmp_path / "trace").exists()


def one_key(manifest):
    return next(case for case in manifest["cases"] if f"{case['id']}.npz" == ONE_KEY)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda m: m.update(version=2), "has version 2, and this release reads 1"),
        (lambda m: m.pop("format"), "manifest.format is missing"),
        (lambda m: m.update(cases=[]), "cases must be a list of one or more"),
        (lambda m: m.update(cases=[3]), "each an object, got [3]"),
        (lambda m: m["cases"].append(one_key(m)), "two cases have the same id"),
        (lambda m: one_key(m).pop("inputs"), "cases[3].inputs is missing"),
        (lambda m: one_key(m).update(id="../one-key"), "id must be made of a-z"),
        (lambda m: one_key(m).update(dtype="int8"), "dtype must be one of"),
        (lambda m: one_key(m)["keywords"].update(causal=True), "unknown arguments ['causal']"),
        (lambda m: one_key(m)["keywords"].update(window=3), "window must be a pair"),
        (lambda m: one_key(m)["results"].pop("output"), "results must have the shapes"),
        (lambda m: one_key(m)["inputs"]["query"].update(shape=[1, 1, 10**9, 4]), "at most 67108864 elements"),
        (lambda m: one_key(m)["inputs"]["query"].update(shape=[4]), "must have query (B, H, L, D)"),
        (lambda m: one_key(m)["inputs"].pop("key"), "inputs.key is missing"),
        (lambda m: one_key(m)["results"].update(output=3), "results.output must be an object"),
    ],
)
def test_an_unusable_manifest_is_named(cli, folders, damage, words):
    path = folders[0] / "manifest.json"
    manifest = json.loads(path.read_text())
    damage(manifest)
    path.write_text(json.dumps(manifest))
    status, text = cli("check", *folders)
    assert status == 2
    assert f" {path}: " in text
    assert words in text


def test_a_damaged_export_is_named(cli, folders):
    cases, results = folders
    assert cli("check", results, cases) == (2, f"error: {results / 'manifest.json'}: no such file\n")
    assert cli("check", cases, cases / "none") == (2, f"error: {cases / 'none'}: no such directory\n")
    rewrite(cases / ONE_KEY, tolerance_output=np.full((1, 1, 1, 4), -1.0))
    assert cli("check", *folders) == (2, f"error: {cases / ONE_KEY}: a tolerance is negative or NaN\n")
    (cases / ONE_KEY).unlink()
    assert cli("check", *folders) == (2, f"error: {cases / ONE_KEY}: no such file\n")
    (cases / "manifest.json").write_text('{"format": ')
    assert "manifest.json: not valid JSON" in cli("check", *folders)[1]
