"""`tune`: time every route that each layer could take, and keep the winners."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch import Tensor, nn

from .. import _compat
from .._check.conditions import setting
from .._compat import tree_leaves, tree_map_only
from .._dispatch import dispatcher, journal, tables, tuned
from .._dispatch.backends import backends
from .._dispatch.plan import Choice, Op, Plan
from .._dispatch.reasons import Reason, cause_and_cure
from .._ops.norm.sync import SyncNormOp
from ..kernels.runtime import device
from .dry_run import DryRun
from .printable import rendered
from .race import race

# Of the RMS. Rounding stays far below it, even where it flips activations in bfloat16. A wrong index does not.
_MOST_ERROR = 0.2
Step = Callable[[], Sequence[Tensor]]


class Row(NamedTuple):
    layer: str  # the tuning key
    route: str
    default: str  # the rules' route
    microseconds: dict[str, float]


@dataclasses.dataclass
class Tuning:
    rows: list[Row]
    files: list[Path]
    emulated: bool

    def __repr__(self) -> str:
        cells = [
            (layer, route, *(f"{times[one]:.1f}" if one in times else "" for one in (route, default, "torch")), default)
            for layer, route, default, times in self.rows
        ]
        what = "the emulator's, and say nothing of a GPU" if self.emulated else "wall time, with backward if it trains"
        notes = (
            [f"Times are {what}.", *(f"Saved in {file}" for file in self.files)] if cells else ["Nothing was tuned."]
        )
        return rendered(("layer", "winner", "µs", "untuned µs", "PyTorch µs", "untuned route"), cells, notes)


class _Call(NamedTuple):
    """`function(*arguments)` makes an op's call again."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    input: Tensor


def _step(call: _Call, trial: tuned.Trial) -> Step:
    """Return a step that runs forward, and backward if it trains, and gives the output and the gradients."""
    arguments = tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), call.arguments)
    leaves = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor) and leaf.requires_grad]
    kind, grads = call.input.device.type, list[Tensor]()

    def step() -> Sequence[Tensor]:
        tuned.trial = trial
        torch.clear_autocast_cache()  # A training step changes the weights.
        result = call.function(*arguments)
        y = result if isinstance(result, Tensor) else tree_leaves(result)[0]
        if not y.requires_grad:
            return (y,)
        if not grads:
            values = torch.randn(y.shape, generator=torch.Generator(y.device).manual_seed(0), device=y.device)
            grads.append(torch.empty_like(y).copy_(values))
        with torch.autocast(kind, enabled=False):
            return y, *torch.autograd.grad(y, leaves, grads, materialize_grads=True)

    return step


@contextlib.contextmanager
def _saving_as_usual() -> Iterator[None]:
    """Switch off the hooks on saved tensors inside the block.

    Activation checkpointing would take the timed calls for a part of the forward pass.
    """
    with contextlib.ExitStack() as stack:
        while hooks := _compat.top_saved_tensors_hooks(True):
            _compat.pop_saved_tensors_hooks()
            stack.callback(_compat.push_saved_tensors_hooks, *hooks)
        yield


def _agree(results: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Return whether the results match the expected ones.

    A gradient that cancels is all noise, so each is allowed a little of the largest.
    """
    sizes = [one.float().norm() for one in expected]
    floor = 0.02 * max(sizes[1:], default=0)
    errors = [(a.float() - b.float()).norm() for a, b in zip(results, expected, strict=True)]
    return all(
        error <= _MOST_ERROR * size + floor * bool(i) for i, (error, size) in enumerate(zip(errors, sizes, strict=True))
    )


class Tuner(DryRun):
    """Times each layer as the forward pass reaches it, on the values that it gets there, unless it is `known`."""

    def __init__(self, model: Any, known: Container[str] = ()) -> None:
        super().__init__("tune", model)
        self._known = known
        self.rows: dict[device.Gpu, dict[str, Row]] = {}
        self.reasons: list[Sequence[Reason]] = []
        self._status = Console(stderr=True).status("")
        self._choices: list[Choice] | None = None  # of the calls that are made again
        self._announced: tuple[Callable[..., Any], tuple[Any, ...]] | None = None

    def announce(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._announced = function, arguments

    def note(self, op: Op, plan: Plan, tensors: Any) -> None:
        again, self._announced = self._announced or (functools.partial(dispatcher.call, op), tuple(tensors)), None
        if self._choices is not None:
            self._choices.append(plan.choice)
        elif not isinstance(op, SyncNormOp):  # Every rank must make the same calls.
            # A stored winner must have beaten every route, whatever the caller allows now.
            every_route = backends("cuda", "triton", "torch")
            with setting(tuned, "trial", None), setting(self, "_choices", []), every_route, _saving_as_usual():
                self._tune(_Call(*again, tensors[0]))

    def _tune(self, call: _Call) -> None:
        probe = tuned.Trial()
        _step(call, probe)()
        assert self._choices
        default, _, reasons = self._choices[0]
        if len(probe.routes) < 2:
            self.reasons += [reasons] if reasons else []
            return
        rows = self.rows.setdefault(device.gpu_of(call.input), {})
        if probe.key in rows or probe.key in self._known:
            return
        self._status.update(f"Tuning {probe.key}")
        with self._status, setting(journal, "listener", None):
            winner, seconds = race(self._sound_steps(call, probe, default), default, call.input.device)
        microseconds = {route: round(time * 1e6, 1) for route, time in seconds.items()}
        rows[probe.key] = Row(probe.key, winner, default, microseconds)

    def _sound_steps(self, call: _Call, probe: tuned.Trial, default: str) -> dict[str, Step]:
        """Return the steps of the routes that run, and give PyTorch's result."""
        yardstick = "torch" if "torch" in probe.routes else default
        steps = {route: _step(call, tuned.Trial(route)) for route in probe.routes}
        expected = steps[yardstick]()
        comparable = all(one.isfinite().all() for one in expected) and not _is_random(call)
        for route in [route for route in steps if route != yardstick]:
            try:
                fault = None if _agree(steps[route](), expected) or not comparable else f"disagrees with {yardstick}"
            except Exception as error:  # Other tiles may need more shared memory than this GPU has.
                fault = f"fails with {type(error).__name__}: {error}"
            if fault:
                del steps[route]
                warnings.warn(f"dgm_ops.tune leaves out {route} for {probe.key}: it {fault}", stacklevel=1)
        return steps

    def store(self, folder: Path | None = None) -> Tuning:
        files = [tables.path_for(gpu, folder) for gpu in self.rows]
        for (gpu, rows), file in zip(self.rows.items(), files, strict=True):
            layers = {row.layer: {"route": row.route, "microseconds": row.microseconds} for row in rows.values()}
            try:
                tables.store(gpu, layers, file)
            except OSError as error:
                tables.keep_in_memory(gpu, layers)
                files = [other for other in files if other != file]
                cure = "The routes last until this process ends. Set XDG_CACHE_HOME to a writable folder"
                warnings.warn(f"dgm_ops cannot write {file}: {error.strerror}. {cure}.", stacklevel=3)
        every = [row for rows in self.rows.values() for row in rows.values()]
        return Tuning(every, files, any(gpu.ordinal < 0 for gpu in self.rows))


def _is_random(call: _Call) -> bool:
    layer = getattr(call.function, "__self__", None)
    return isinstance(layer, nn.RNNBase) and layer.training and layer.dropout > 0


def tune(model: nn.Module | Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Tuning:
    """Time each route of each layer that `model(*inputs, **keywords)` reaches, and store the winners for this GPU.

    PyTorch's own ops are among the routes. Later calls and later processes take the winners without timing anything.
    Call it as the model will run: fused, in the same mode, and under the same autocast and gradient mode. The model,
    the inputs and the random state are left as they were. Print the result to see the times.
    """
    tuner = Tuner(model)
    tuner.run(inputs, keywords)
    if not tuner.rows:
        reason = (
            cause_and_cure(tuner.reasons[0])
            if tuner.reasons
            else "no layer has a choice. Call dgm_ops.fuse(model) first"
        )
        warnings.warn(f"dgm_ops.tune found nothing to time: {reason}.", stacklevel=2)
    return tuner.store()
