"""A test that takes `backend`, `device`, `variant` or `dtype` runs once for each of them."""

import collections
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("harness", "padding")

import gpu_trace  # noqa: E402
from deltarule import _native  # noqa: E402
from harness import CPU, CPU_BACKENDS, CUDA, CUDA_BACKENDS, DTYPES, SHARED_KB, VARIANTS  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--every-kernel", action="store_true", help="fail unless every GPU kernel is launched"
    )


def pytest_configure(config):
    _native.limit_shared_bytes(1024 * SHARED_KB)
    if config.getoption("every_kernel"):
        _native.start_trace(0)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    gpu_trace.launched_so_far.update(getattr(node, "workeroutput", {}).get("kernels", ()))


def pytest_sessionfinish(session):
    gpu_trace.take_launches()
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["kernels"] = sorted(gpu_trace.launched_so_far)
    elif session.config.getoption("every_kernel"):
        compiled = gpu_trace.compiled_kernels()
        missed = sorted(compiled - gpu_trace.launched_so_far)
        print(f"\n{len(compiled) - len(missed)} of {len(compiled)} GPU kernels were launched")
        print(*(f"never launched: {name}" for name in missed), sep="\n")
        if missed or not compiled:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_make_parametrize_id(val):
    if isinstance(val, torch.dtype):
        return str(val).removeprefix("torch.")
    if isinstance(val, tuple | list) and all(isinstance(item, int) for item in val):
        return "x".join(map(str, val))
    return None


@pytest.hookimpl(trylast=True)  # back ends vary fastest, so they can share a cached reference
def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    chosen = {name.strip() for mark in marks for name in mark.args[0].split(",")}
    defaults = {
        "variant": VARIANTS,
        "dtype": DTYPES,
        "device": [CPU.as_param("cpu"), CUDA.as_param("cuda")],
        "backend": [backend.as_param() for backend in CPU_BACKENDS + CUDA_BACKENDS],
    }
    for name, values in defaults.items():
        if name in metafunc.fixturenames and name not in chosen:
            metafunc.parametrize(name, values)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(report.longrepr[2] for report in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")


@pytest.fixture(autouse=True)
def _seed():
    torch.default_generator.manual_seed(0)
