"""nvidia-smi is played by a script that prints what the real one does."""

import pytest

from cellsched.agents.agent import Settings, _describe_host
from cellsched.cellstate.errors import InputError
from cellsched.local.doctor import examine

pytestmark = pytest.mark.integration

LISTING = """
echo '0, GPU-aa11, NVIDIA H100, Disabled'
echo '1, GPU-bb22, NVIDIA H100, Enabled'
echo '2, GPU-cc33, T4, [N/A]'
"""


@pytest.fixture
def install_program(open_directory, monkeypatch):
    monkeypatch.setenv("PATH", str(open_directory))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(name, script):
        (open_directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (open_directory / name).chmod(0o755)

    return install


def describe_host(gpu_count=None):
    hello = _describe_host(Settings("host", "/", "/", 2, {}, gpus=gpu_count), "id", None)
    return [int(name[4:]) for name in hello.counters if name.startswith("gpu:")], hello.labels


@pytest.mark.parametrize(
    ("listing", "visible", "gpu_count", "expected"),
    [
        (None, None, None, []),
        (None, None, 2, [0, 1]),
        (None, "2,3", 2, [2, 3]),
        ("exit 6", None, None, []),
        (LISTING, None, None, [0, 2]),
        (LISTING, None, 2, [0, 2]),
        (LISTING, "2,GPU-aa", None, [0, 2]),
        (LISTING, "GPU-cc,0", 1, [2]),
        (LISTING, "0,-1,2", None, [0]),
        (LISTING, "", None, []),
    ],
    ids=range(10),
)
def test_only_visible_gpus_without_mig_are_offered(
    install_program, monkeypatch, listing, visible, gpu_count, expected
):
    if listing:
        install_program("nvidia-smi", listing)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices, labels = describe_host(gpu_count)
    assert (devices, "gpu-error" in labels) == (expected, False)


def test_gpu_count_above_the_visible_devices_is_rejected(install_program, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    with pytest.raises(InputError, match=r"--gpus is 2, but .* leave 1 usable"):
        describe_host(2)


@pytest.mark.parametrize(("listing", "exit_code", "expected"), [("", 9, []), (LISTING, 15, [0, 2])])
def test_nvidia_smi_failure_is_reported_and_working_gpus_are_offered(
    install_program, listing, exit_code, expected
):
    install_program("nvidia-smi", f"{listing}echo 'Unknown Error'; exit {exit_code}")
    devices, labels = describe_host()
    error = f"nvidia-smi exited with code {exit_code}: Unknown Error"
    assert (devices, labels["gpu-error"]) == (expected, error)
    assert error in {finding.check: finding.problem for finding in examine()}["gpu"]


def test_bubblewrap_that_fails_is_reported_and_not_offered(install_program):
    install_program("bwrap", "echo 'bwrap: No permissions to create new namespace' >&2; exit 1")
    assert "bubblewrap" not in describe_host()[1]
    problems = {finding.check: finding.problem for finding in examine()}
    assert "No permissions to create new namespace" in problems["bubblewrap"]
