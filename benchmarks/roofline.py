"""Read the sm_90 machine code and plans of the convolutions, norms and time loops. It needs no GPU."""

import argparse
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.cases.workloads import LARGE, NARROW, NORMS, SEQUENCES
from benchmarks.measure import norm_plans, time_loops
from benchmarks.measure.issue_counts import LayerCounts, count_layer
from dgm_ops.kernels.conv.halo import THIN

MOST_PER_MMA, MOST_OVER_ROOFLINE = 8, 2
_VARIANTS = {"float32": (torch.float32, False), "bfloat16": (torch.bfloat16, True), "float16": (torch.float16, True)}


def misses(counts: LayerCounts) -> list[str]:
    """A thin layer has few mma to begin with, so only its time is judged."""
    thin = min(counts.block.weight[:2]) <= THIN
    failed = {
        "per mma": not thin and counts.instructions_per_mma > MOST_PER_MMA,
        "time": counts.issue_seconds > MOST_OVER_ROOFLINE * counts.roofline_seconds,
        "spills": counts.spilled_bytes > 0,
    }
    return [name for name, missed in failed.items() if missed]


def _row(index: int, variant: str) -> list[str]:
    counts = count_layer(NARROW[index], *_VARIANTS[variant])
    issue, roofline = counts.issue_seconds, counts.roofline_seconds
    return [
        NARROW[index].name, f"{counts.instructions_per_mma:.1f}", f"{issue * 1e6:.1f}", f"{roofline * 1e6:.1f}",
        f"{issue / roofline:.2f}", str(counts.spilled_bytes), ", ".join(misses(counts)),
    ]  # fmt: skip


def _convolutions(words: str, variant: str) -> list[list[str]]:
    chosen = [index for index, case in enumerate(NARROW) if words in case.name]
    columns = ["Layer", "Instructions per mma", "Issue bound, µs", "Roofline, µs", "Ratio", "Spilled bytes", "Misses"]
    with ProcessPoolExecutor() as pool:
        return [columns, *pool.map(_row, chosen, [variant] * len(chosen))]


def _norms(words: str, variant: str) -> list[list[str]]:
    return norm_plans.rows(*_VARIANTS[variant], [case for case in (*NORMS, *LARGE) if words in case.name])


def _time_loops(words: str, variant: str) -> list[list[str]]:
    return time_loops.rows([case for case in SEQUENCES if words in case.name], _VARIANTS[variant][:1])


_TABLES = {
    "convolutions": (_convolutions, "Forward, dgrad and wgrad together. These are bounds from counts, not GPU times."),
    "norms": (_norms, "Passes are forward and backward together. An H100 needs about 20 KB in flight per SM."),
    "loops": (_time_loops, "Instructions that a warp issues in one time step."),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.roofline", description=__doc__)
    parser.add_argument("--dtype", choices=_VARIANTS, default="float32", help="float32 is NCHW, 16 bits channels_last")
    parser.add_argument("--table", choices=_TABLES, nargs="+", default=list(_TABLES), help="all, by default")
    parser.add_argument("-k", default="", metavar="WORDS", help="only the layers whose names hold these")
    options = parser.parse_args(argv)
    printed = False
    for make, caption in map(_TABLES.__getitem__, options.table):
        header, *rows = make(options.k, options.dtype)
        table = Table(*header, box=box.MARKDOWN)
        for row in rows:
            table.add_row(*row)
        if rows:
            Console(width=200).print(table, caption)
        printed |= bool(rows)
    if not printed:
        parser.error(f"no layer's name holds {options.k!r}")


if __name__ == "__main__":
    main()
