"""The list of benchmarks: each workload in each dtype and layout, and what is timed of it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.cases.steps import TRAININGS, Training
from benchmarks.cases.tiny import TINY
from benchmarks.cases.workloads import CONVS, CRITICS, LARGE, NORMS, SAMPLING, SEQUENCES
from benchmarks.reporting.results import Result, key_of
from dgm_ops._check.cases import Case

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FACTORS = (2, 5, 10)
_SWEPT = [
    "autoencoder: conv 16>32@32 k3 s2",
    "autoencoder: conv 32>16@32 k3 s1 bilinear",
    "dcgan: conv 64>128@32 k4 s2",
    "vae: batch norm 32@32x32",
    "wgan critic: instance norm 128@16x16",
    "wgan critic: group norm 256@8x8",
    "char-rnn: lstm 65>128x2",
    "char-rnn large: lstm 65>512x3",
]


class Job(NamedTuple):
    suite: str
    source: Case | Training
    dtype: str  # A whole step keeps float32 parameters, and runs in this under autocast.
    layout: str  # "nchw", "nhwc", or "" for a tensor that has only one
    passes: tuple[str, ...]  # Targets are set on the last.
    axis: str = ""  # "batch", "plane" or "length", which is `factor` times the workload's
    factor: int = 1

    @property
    def name(self) -> str:
        return self.source.name + f", {self.axis} x{self.factor}" * bool(self.axis)

    @property
    def key(self) -> str:
        return key_of(self.suite, self.dtype, self.layout, self.name)

    @property
    def autocast(self) -> torch.dtype | None:
        return DTYPES[self.dtype] if self.suite == "steps" and self.dtype != "fp32" else None

    @property
    def saves(self) -> bool:
        """Whether what forward saves is all that the last pass keeps."""
        return self.passes[-1] in ("forward + backward", "training step")

    def blank(self, providers: Sequence[str], shape: Sequence[int] = ()) -> Result:
        return Result(self.suite, self.dtype, self.layout, self.name, list(shape), asked=list(providers))

    def make(self, device: torch.device, tiny: bool) -> tuple[nn.Module, Tensor]:
        """The stock module and its input."""
        torch.manual_seed(0)
        if isinstance(self.source, Training):
            module, x = self.source.make(tiny)
            return laid_out(module.to(device), x.to(device), self.layout)
        case = TINY[self.source] if tiny else self.source._replace(shape=self._scaled(self.source.shape))
        layer: Any
        layer, x = case.make(DTYPES[self.dtype], device, self.layout == "nhwc")
        if self.name.startswith("word model"):
            layer.dropout = 0.5
        return layer, x

    def _scaled(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.axis == "plane":
            return *shape[:2], *(round(side * math.sqrt(self.factor)) for side in shape[2:])
        at = int(self.axis == "batch" and self.source in SEQUENCES)  # [steps, batch, features]
        return *shape[:at], shape[at] * self.factor, *shape[at + 1 :]


def laid_out(module: Any, x: Tensor, layout: str) -> tuple[nn.Module, Tensor]:
    """Changes the module in place."""

    def convert(tensor: Tensor) -> Tensor:
        formats = {4: torch.channels_last, 5: torch.channels_last_3d} if layout == "nhwc" else {}
        wanted = formats.get(tensor.dim(), torch.contiguous_format)
        return torch.empty_like(tensor, memory_format=wanted).copy_(tensor) if tensor.dim() > 3 else tensor

    return module._apply(convert), convert(x.detach()).requires_grad_(x.requires_grad)


def _variants(suite: str, sources: Sequence[Case | Training], *passes: str) -> Iterator[Job]:
    for source in sources:
        images = source.images if isinstance(source, Training) else len(source.shape) > 3
        half = suite == "recurrent" or source.name.startswith("nnU-Net")
        for dtype in list(DTYPES)[: 2 + half]:
            yield from (Job(suite, source, dtype, layout, passes) for layout in (("nchw", "nhwc") if images else ("",)))


def _sweep(usual: Sequence[Job]) -> Iterator[Job]:
    for job in usual:
        if job.name in _SWEPT and (job.dtype, job.layout) not in [("fp32", "nhwc"), ("bf16", "nchw"), ("bf16", "")]:
            for axis in ("batch", "plane" if job.layout else "length"):
                yield from (job._replace(suite="sweep", passes=job.passes[1:], axis=axis, factor=n) for n in FACTORS)


_BOTH = ("forward", "forward + backward")
_LAYERS = [
    *_variants("convs", CONVS, *_BOTH),
    *_variants("norms", NORMS, *_BOTH),
    *_variants("recurrent", SEQUENCES, *_BOTH),
    *_variants("recurrent", [SAMPLING], "inference"),
]
JOBS = [
    *_LAYERS,
    *_variants("second", CRITICS, "gradient penalty", "second derivative"),
    *_variants("large", LARGE, *_BOTH),
    *_variants("steps", TRAININGS, "training step"),
    *_sweep(_LAYERS),
]

# A case for every target comes first, in case the time runs out.
QUICK = [
    "convs fp32 nchw autoencoder: conv 16>32@32 k3 s2",
    "norms fp32 nchw wgan critic: instance norm 128@16x16",
    "norms bf16 nhwc style transfer: instance norm 64@128x128",
    "recurrent fp32 char-rnn large: lstm 65>512x3",
    "norms fp32 nchw diffusion stage: group norm 128@64x64 SiLU",
    "convs fp32 nchw dcgan: conv 64>128@32 k4 s2",
    "second fp32 nchw wgan critic: instance norm 128@16x16",
    "large bf16 nchw large: instance norm 256@64x64",
    "recurrent fp16 cuDNN's best case: lstm 768>768x1",
    "steps fp32 nchw autoencoder",
    "steps fp32 nchw wgan-gp critic",
    "steps fp32 char-rnn large",
    "convs bf16 nhwc autoencoder: conv 32>16@32 k3 s1 bilinear",
    "convs fp32 nchw autoencoder: conv 1>16@64 k3 s2",
    "convs bf16 nhwc wgan generator: conv 256>128@8 k5 s2 transposed",
    "norms fp32 nchw vae: batch norm 32@32x32",
    "norms fp32 nchw cyclegan: instance norm 256@64x64",
    "norms bf16 nhwc diffusion stage: group norm 128@64x64 SiLU modulated",
    "recurrent fp32 char-rnn: gru 65>128x2",
    "recurrent fp32 sampling: lstm 65>512x3",
    "recurrent bf16 tagger: lstm 128>256x2",
]
# What a dry run on the stand-in GPU takes: those, every model, and one case of each suite, dtype and layout.
SAMPLE = {
    *QUICK,
    *{job.name: job.key for job in reversed(JOBS) if job.suite == "steps"}.values(),
    *{(job.suite, job.dtype, job.layout): job.key for job in reversed(JOBS)}.values(),
}
