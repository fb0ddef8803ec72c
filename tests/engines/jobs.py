"""Runs each engine in a process of its own, which stays off the network."""

import contextlib
import fcntl
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[2]

_OFFLINE = {
    # Without these, vLLM reports its usage, and finds its own address by probing an outside one.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "FLASHINFER_DISABLE_VERSION_CHECK": "1",
    # These would compile for minutes.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "VLLM_KIMI_K3_GEMM_AR": "0",
    # The scripts reach into the engine.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
WITHOUT_GPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_CI_ENV": "1",
}


def _advertise(folder, name, groups):
    metadata = folder / f"{name}-0.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 0\n")
    sections = (
        f"[{group}]\n" + "".join(f"{key} = {target}\n" for key, target in entries.items())
        for group, entries in groups.items()
    )
    (metadata / "entry_points.txt").write_text("".join(sections))


def environment(folder):
    """With the checkout's entry points, as if it were installed."""
    plugins = folder / "plugins"
    support = {"vllm.general_plugins": {"proof": "tests.engines.vllm_support:register"}}
    _advertise(plugins, "proof", support)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    _advertise(plugins, "deltarule", project["entry-points"])
    path = os.pathsep.join([os.environ.get("PYTHONPATH", "."), str(ROOT), str(plugins)])
    own = {"PYTHONPATH": path, "VLLM_CACHE_ROOT": str(folder / "cache")}
    return os.environ | _OFFLINE | own


def run(job, stem, variables, timeout):
    """Leaves the job's output in `stem`.log, and its result, if it gets one, in `stem`.json."""
    result = Path(f"{stem}.json")
    result.unlink(missing_ok=True)
    command = [sys.executable, "-m", f"tests.engines.{job['module']}", json.dumps(job), str(result)]
    started = time.monotonic()
    with Path(f"{stem}.log").open("w") as log:
        try:
            subprocess.run(command, env=variables, stdout=log, stderr=log, timeout=timeout)
        except subprocess.TimeoutExpired:
            print(f"\nstopped after {timeout} s", file=log)
    ending = "done" if result.exists() else f"FAILED, see {stem}.log"
    print(f"{stem.name}: {ending} ({time.monotonic() - started:.0f} s)", flush=True)


@contextlib.contextmanager
def _lock(mode):
    with Path(sys.argv[2]).with_name("lock").open("a") as file:
        fcntl.flock(file, mode)
        yield


def serve(prepare, measure=None):
    """A job's side of `run`. `measure` waits until no other job is at work."""
    with _lock(fcntl.LOCK_SH):
        result = prepare(json.loads(sys.argv[1]))
    if measure is not None:
        with _lock(fcntl.LOCK_EX):
            result = measure(result)
    Path(sys.argv[2]).write_text(json.dumps(result))
    sys.stdout.flush()
    os._exit(0)  # an engine takes long to shut down
