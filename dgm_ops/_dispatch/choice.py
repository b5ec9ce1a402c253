"""The one place that chooses a call's route. Dynamo traces it, on symbolic sizes."""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..kernels.runtime import device
from . import tuned
from .backends import forbidden
from .plan import Candidate, Choice, Op, Tensors
from .reasons import MALFORMED, Reason, Why

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def choose(op: Op, tensors: Any, triton_failure: str | None = None) -> Choice:
    """Return the tuned route, or else the rules' route, or else PyTorch's with the reasons."""
    x = tensors[0]

    def triton() -> Reason | None:
        if reason := forbidden("triton"):
            return reason
        failure = triton_failure or _triton_failure(x.is_cuda)
        return None if failure is None else Reason(Why.TRITON_FAILED, (failure,))

    candidates = _opaque(tensors) or op.candidates(triton, *tensors)
    if isinstance(candidates, Reason):
        return Choice("torch", None, (candidates,))
    tunable = {one.name: one for one in candidates if one.by_tuning}
    if tunable and tuned.applies(x):
        winner = tuned.choose(op, tensors, list(tunable), lambda name: tunable[name].obstacle() is None)
        if winner is not None:
            one = tunable[winner]
            why = Why.TUNED_TORCH if one.route is None else Why.TUNED_CUDNN if one.partial else None
            return Choice(winner, one.route, () if why is None else (Reason(why),))
    return _by_rule([one for one in candidates if one.by_rule])


def _by_rule(candidates: list[Candidate]) -> Choice:
    obstacles: list[Reason] = []
    slower = [one for one in candidates if one.slower is not None]
    for one in [one for one in candidates if one.slower is None] + slower:
        obstacle = one.obstacle()
        if obstacle is None:
            passed: list[Any] = obstacles + [other.slower for other in slower] if one.partial else []
            return Choice(one.name, one.route, tuple(passed))
        obstacles.append(obstacle)
    return Choice("torch", None, tuple(obstacles))


@_compat.run_by_dynamo
def _exporting() -> bool:
    """Return whether torch.export is running.

    Where Dynamo 2.11 sees this call, it answers yes under torch.compile too.
    """
    return torch.compiler.is_exporting()


def exported_or_traced() -> bool:
    return _exporting() or torch.jit.is_tracing()


def _opaque(tensors: Tensors) -> Reason | None:
    """Return why the kernels cannot see these tensors' memory, or must not be seen by whoever is watching."""
    for tensor in tensors:
        if tensor is not None and type(tensor) not in PLAIN_TYPES:
            return Reason(Why.TENSOR_TYPE, (type(tensor).__name__,))
    if exported_or_traced():
        return Reason(Why.EXPORTING)
    if _compat.functorch_is_active() or _compat.forward_ad_is_active():
        return Reason(Why.TRANSFORMED)
    if _compat.function_mode_is_active():
        return Reason(Why.FUNCTION_MODE)
    if tensors[0] is None:
        return MALFORMED
    if not torch.compiler.is_dynamo_compiling():
        for tensor in tensors:
            if tensor is not None and not _compat.plain_keys(tensor):
                return Reason(Why.NOT_DENSE, (tensor.device.type, tensor.layout))
    return None


@_compat.run_by_dynamo
def _triton_failure(on_gpu: bool) -> str | None:
    from ..kernels.runtime.launch import obstacle

    return obstacle() if on_gpu else None


@_compat.run_by_dynamo
def _is_supported(where: torch.device) -> bool:
    return where.type != "cuda" or (not torch.version.hip and device.cuda_gpu(where.index).capability >= 80)


def out_of_reach(dtype: torch.dtype, x: Tensor) -> Reason | None:
    """Return why no kernel computes in `dtype` on x's device, or None."""
    if dtype not in FLOATS:
        return Reason(Why.DTYPE, (dtype,))
    if not x.is_cuda and not (x.is_cpu and device.cpu_stand_in is not None):
        return Reason(Why.DEVICE, (x.device.type,))
    if not device.HAS_TRITON and not device.previewing():
        return Reason(Why.NO_TRITON)
    return None if _is_supported(x.device) else Reason(Why.OLD_GPU)


def within_reach(x: Tensor) -> bool:
    """Return, quickly, whether it is of a type, device and dtype that kernels may take."""
    return type(x) is Tensor and (x.is_cuda or (x.is_cpu and device.cpu_stand_in is not None)) and x.dtype in FLOATS


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return what autocast would run a convolution or a recurrent layer in, on x's device."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


def compute_dtype(operand: Tensor, autocast: torch.dtype | None) -> torch.dtype:
    return autocast if autocast is not None and operand.dtype in FLOATS else operand.dtype
