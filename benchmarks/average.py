"""The time and the peak memory of averaging three checkpoints, at two sizes. Each runs in a new process."""

import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import relight
from benchmarks import report
from benchmarks.convert import MIB, check, peak, weights
from benchmarks.memory import ALLOWANCE
from benchmarks.workloads import remove, sync

SIZES = (0.5, 5)  # GB in each checkpoint


def run(sources: list[Path], destination: Path) -> dict[str, float]:
    average = relight.average  # This does the imports, which aren't measured.
    before, began = peak(), time.perf_counter()
    average(sources, destination)
    return {"seconds": time.perf_counter() - began, "MiB": (peak() - before) / MIB}


def measure(gigabytes: float, folder: Path) -> dict[str, float]:
    """The three have equal values, so their mean must have those too."""
    sources = [folder / str(number) for number in range(3)]
    for source in sources:
        relight.save({"model": weights(gigabytes)}, source)
        sync(source, evict=True)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        figures = pool.apply(run, (sources, folder / "mean"))
    for source in sources:
        remove(source)
    relight.convert(folder / "mean", folder / "mean.pt", to="torch", component="model")
    check(folder / "mean.pt", gigabytes)
    return figures


def main() -> None:
    figures = {}
    for gigabytes in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            found = figures[f"{gigabytes:g} GB"] = measure(gigabytes, Path(folder))
        print(f"three of {gigabytes:g} GB: {found['seconds']:.2f} s, {found['MiB']:.0f} MiB", flush=True)
    report.record("average", figures)
    if any(found["MiB"] > ALLOWANCE for found in figures.values()):
        sys.exit(f"Averaging took more than {ALLOWANCE} MiB.")


if __name__ == "__main__":
    main()
