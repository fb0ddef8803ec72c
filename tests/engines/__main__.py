"""Proves the plugins in the engines' published packages, and times them. See docs/engines.md."""

import argparse
import fnmatch
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.engines import cases, jobs, report


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.engines", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of job names, as in 'vllm-*'")
    parser.add_argument("--out", type=Path, default=Path("build/engines/out"), help="for the logs")
    parser.add_argument("--jobs", type=int, default=1, help="engines at once")
    parser.add_argument("--timeout", type=int, default=1800, help="seconds for a proof's engine")
    parser.add_argument("--time", action="store_true", help="time vLLM too; needs a GPU")
    parser.add_argument("--report", action="store_true", help="only report the results in --out")
    arguments = parser.parse_args()
    gpu = torch.cuda.is_available()
    if arguments.time and not gpu:
        parser.error("--time: expected a GPU")
    known = (cases.timings() if arguments.time else {}) | cases.proofs(gpu)
    chosen = {
        name: job
        for name, job in known.items()
        if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns)
    }
    if not chosen:
        parser.error(f"expected a pattern that matches one of {', '.join(known)}")
    chosen |= {job["plain"]: known[job["plain"]] for job in chosen.values() if "plain" in job}
    folder = arguments.out.resolve()

    def run(name):
        job = chosen[name]
        # A timing may have to wait for every other engine.
        timeout = arguments.timeout * (2 if "time" in job["module"] else 1)
        own = {} if gpu and name.startswith("vllm") else jobs.WITHOUT_GPU
        jobs.run(job, folder / name, variables | own | {"DELTARULE": str(job["switch"])}, timeout)

    if not arguments.report:
        variables = jobs.environment(folder)
        for alone, workers in (False, arguments.jobs), (True, 1):
            names = [name for name, job in chosen.items() if job.get("alone", False) == alone]
            with ThreadPoolExecutor(workers) as pool:
                list(pool.map(run, names))
    print(f"\nOn {torch.cuda.get_device_name() if gpu else 'the CPU'}")
    sys.exit(0 if report.show(chosen, folder) else 1)


main()
