"""The targets on an H100, and whether a run meets them."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.cases.jobs import JOBS, Job
from benchmarks.cases.providers import compiles
from benchmarks.reporting.results import Result, Run

MODES = {"graph": "graph replay", "wall": "wall time"}
SAVED_CASE, MOST_SAVED = "steps fp32 nchw autoencoder", 0.65
LEAST_ALONE = 0.95  # of any single case on the default route
_LEAST_COPY_SHARE = 0.85
_LEAST_WALL = 1.25  # where the goal is set on graph replay


class Target(NamedTuple):
    name: str
    covers: Callable[[Job], bool]
    eager: float
    compile: float | None = None
    in_both_modes: bool = True


class Row(NamedTuple):
    target: str
    measure: str
    goal: str
    value: float | None
    verdict: str  # "met", "missed" or "not measured"
    cases: int  # of `total` that were measured
    total: int
    at_best: float | None = None  # against eager in whichever layout or 16-bit type is faster


def _convs(narrow: bool) -> Callable[[Job], bool]:
    def covers(job: Job) -> bool:
        if job.suite != "convs":
            return False
        channels = job.name.partition(": conv ")[2].partition("@")[0].split(">")
        return (max(map(int, channels)) <= 32) == narrow

    return covers


def _instance(layout: str) -> Callable[[Job], bool]:
    return lambda job: job.suite == "norms" and "instance" in job.name and job.layout == layout


def _recurrent(job: Job) -> bool:
    return job.suite == "recurrent" and "best case" not in job.name and "forward + backward" in job.passes


def _step(name: str) -> Callable[[Job], bool]:
    return lambda job: job.suite == "steps" and job.name == name


TARGETS = [
    Target("conv block, up to 32 channels", _convs(narrow=True), 2.5, 1.5, in_both_modes=False),
    Target("conv block, wider", _convs(narrow=False), 1.2, 1.0, in_both_modes=False),
    Target("instance norm + activation, NCHW", _instance("nchw"), 2.5, 1.2),
    Target("instance norm + activation, channels_last", _instance("nhwc"), 3.5, 1.2),
    Target("GroupNorm + SiLU", lambda job: job.suite == "norms" and "SiLU" in job.name, 3, 1.2),
    Target("second derivative of a norm", lambda job: job.suite == "second" and " norm " in job.name, 10),
    Target("recurrent layers", _recurrent, 2.5),
    Target("cuDNN's best case", lambda job: "best case" in job.name and job.dtype == "fp16", 1.2),
    Target("whole step: autoencoder", _step("autoencoder"), 3, 1.2, in_both_modes=False),
    Target("whole step: WGAN-GP critic", _step("wgan-gp critic"), 2, in_both_modes=False),
    Target("whole step: char-rnn large", _step("char-rnn large"), 3, in_both_modes=False),
]


def speed_up(result: Result, mode: str, *baselines: str, step: str | None = None) -> float | None:
    """Of ours over the fastest of the baselines."""
    figures = result.main if step is None else result.figures[step]
    times = [figures[name][mode] for name in baselines if figures.get(name, {}).get(mode)]
    ours = figures.get("ours", {}).get(mode)
    return min(times) / ours if times and ours else None


def over_eager(result: Result, mode: str, step: str | None = None) -> float | None:
    """cuDNN's persistent kernel takes only float16, so in bfloat16 that time counts too."""
    return speed_up(result, mode, "eager", *["eager fp16"] * (result.dtype == "bf16"), step=step)


def ceiling_share(result: Result, step: str, mode: str, rates: dict[str, float]) -> tuple[float, str] | None:
    """The least time that the card's rates allow over ours, and which rate sets it."""
    work, ours = result.work.get(step), result.figures.get(step, {}).get("ours", {}).get(mode)
    if not (work and ours and rates):
        return None
    least, limit = max((work["bytes"] / rates["copy"], "copy"), (work["flop"] / rates[result.dtype], "matrix"))
    return least / ours, limit


def _row(
    name: str, measure: str, goal: float, jobs: Sequence[Job], run: Run | None,
    value_of: Callable[[Result], float | None], combine: Callable[[list[float]], float] = statistics.geometric_mean,
) -> Row:  # fmt: skip
    """A wrong result or a failure of the default route misses the target, however fast the rest is."""
    found = [run.results[job.key] for job in jobs if run and job.key in run.results]
    values = [value for result in found if (value := value_of(result)) is not None]
    wrong = any(what in ("ours: parity", "ours: check") for result in found for what in result.faults)
    value = combine(values) if values else None
    verdict = "missed" if wrong else "not measured" if value is None else "met" if value >= goal else "missed"
    return Row(name, measure, f"≥ {goal:g}x", value, verdict, len(values), len(jobs))


def _speed_rows(target: Target, mode: str, run: Run | None) -> Iterator[Row]:
    jobs, relaxed = [job for job in JOBS if target.covers(job)], mode == "wall" and not target.in_both_modes

    def row(baseline: str, goal: float, value_of: Callable[[Result], float | None]) -> Row:
        return _row(target.name, f"{baseline}, {MODES[mode]}", _LEAST_WALL if relaxed else goal, jobs, run, value_of)

    best = row("", 0, lambda result: speed_up(result, mode, "eager", "eager relaid", "eager fp16"))
    yield row("eager", target.eager, lambda result: over_eager(result, mode))._replace(at_best=best.value)
    if target.compile and all(map(compiles, jobs)):
        yield row("torch.compile", target.compile, lambda result: speed_up(result, mode, "compile"))


def _saved_row(run: Run | None, counted: Run | None) -> Row:
    found = (
        run and run.results.get(SAVED_CASE),
        counted and counted.results.get(SAVED_CASE.replace("steps", "host")),
    )
    pairs = [[one.main.get(name, {}).get("saved") for name in ("ours", "eager")] for one in found if one]
    share = next((ours / eager for ours, eager in pairs if ours and eager), None)
    verdict = "not measured" if share is None else "met" if share <= MOST_SAVED else "missed"
    return Row(
        "autoencoder", "bytes saved for backward, counted", f"≤ {MOST_SAVED}x", share, verdict, int(bool(share)), 1
    )


def _floor_rows(mode: str, run: Run | None) -> Iterator[Row]:
    def share(result: Result) -> float | None:
        found = ceiling_share(result, "forward + backward", mode, run.machine.rates if run else {})
        return found and found[0]

    large = [job for job in JOBS if job.suite == "large" or job.name.startswith("nnU-Net")]
    yield _row("norms on 256 MB and more", f"the copy rate, {MODES[mode]}", _LEAST_COPY_SHARE, large, run, share)
    compiled = f"torch.compile, {MODES[mode]}"
    yield _row("norms on 256 MB and more", compiled, 1.2, large, run, lambda one: speed_up(one, mode, "compile"))
    worst = f"eager, {MODES[mode]}"
    yield _row("the worst single case", worst, LEAST_ALONE, JOBS, run, lambda one: over_eager(one, mode), min)


def evaluate(run: Run | None, counted: Run | None) -> list[Row]:
    """`run` is a GPU's, and `counted` the one without a GPU."""
    rows = [row for target in TARGETS for mode in MODES for row in _speed_rows(target, mode, run)]
    floors = sorted((row for mode in MODES for row in _floor_rows(mode, run)), key=lambda row: row.target)
    return [*rows, *floors, _saved_row(run, counted)]
