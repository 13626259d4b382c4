"""The GPU report and the sweep of architectures, run as a user runs them."""

import pytest

from tests.support.scripts import run


@pytest.mark.manual
def test_the_gpu_report_holds_the_tests_and_the_benchmark(tmp_path):
    options = ["--device", "cpu", "--tests", "odd_layouts", "--groups", "packed", "--seconds", "0"]
    run("benchmarks/gpu_report.py", *options, "--out", tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    memory = float(report.splitlines()[-1].split("|")[-2])
    assert "CPU stand-ins" in report and "3 passed, 0 failed" in report and 0 < memory < 0.5


@pytest.mark.manual
def test_sweep():
    output = run("benchmarks/sweep_architectures.py", "llama", "bloom", "mamba", "mimo_v2_flash")
    assert "mimo_v2_flash: exact" in output  # its eager attention subtracts the largest score
    assert "llama: exact" in output and "bloom: exact by its example" in output and "mamba: refused" in output
