"""Runs the benchmarks beside their peers, and writes the table and the chart for the docs."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import os
import pkgutil
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.harness import CASES, Bench
from benchmarks.report import write_report

HERE = Path(__file__).parent
RESULTS = HERE / "results.json"


def hardware(gpu: bool) -> str:
    cores = f"{len(os.sched_getaffinity(0))} CPU cores"
    if not gpu:
        return cores
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    return f"{subprocess.check_output(query, text=True).splitlines()[0]}, {cores}"


def main() -> int:
    for module in pkgutil.iter_modules([str(HERE / "cases")]):
        importlib.import_module(f"benchmarks.cases.{module.name}")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--small", action="store_true", help="only check the scripts, on the CPU")
    parser.add_argument("--results", type=Path, default=RESULTS, help="file to update")
    parser.add_argument("--only-report", action="store_true", help="rewrite the docs, run nothing")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"no case is called {unknown[0]!r}; choose from {', '.join(CASES)}")
    gpu = not args.small and shutil.which("nvidia-smi") is not None
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    failed = []
    caches = tempfile.TemporaryDirectory()
    for name in [] if args.only_report else args.cases or CASES:
        # Each case starts with an empty cache, so that its compile times are real.
        os.environ["SPARKGPU_CACHE_DIR"] = tempfile.mkdtemp(dir=caches.name)
        bench, start = Bench(small=args.small, gpu=gpu), time.perf_counter()
        try:
            CASES[name](bench)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        finally:
            bench.close()
        print(f"-- {name}: {time.perf_counter() - start:.0f} s", flush=True)
        if not args.small and name not in failed:
            figures = [dataclasses.asdict(figure) for figure in bench.figures]
            results.setdefault(hardware(gpu), {})[name] = figures
            args.results.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    if not args.small and args.results == RESULTS:
        write_report(results, HERE.parent / "docs")
    if failed:
        print("failed:", ", ".join(failed))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
