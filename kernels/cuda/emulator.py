"""Run the CUDA sources on CPU tensors, through the same bindings. `csrc/emulator` does the work."""

import ctypes
import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from ..runtime.device import Gpu
from ..runtime.records import EmulationError, Record, Traffic, note
from .build import Recipe, build
from .library import Binding, Library, load

_SOURCES = ("emulator/scheduler.cpp", "emulator/memory.cpp", "emulator/instructions.cpp", "emulator/cluster.cpp")
_lock = threading.Lock()  # The emulated machine is global.


@dataclasses.dataclass
class Conditions:
    """What each launch meets. Any six seeds in a row cover every kind of schedule."""

    seeds: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    cooperative_limit: int = 2**31  # blocks
    cluster_limit: int = 16  # blocks in one cluster


conditions = Conditions()


@functools.cache
def machine() -> ctypes.CDLL:
    return load(build(Recipe("machine", _SOURCES, ("-O2",), None)), ctypes.RTLD_GLOBAL)


class EmulatedLibrary(Library):
    def __init__(self, recipe: Recipe, gpu: Gpu) -> None:
        machine()
        super().__init__(recipe._replace(capability=None, flags=(*recipe.flags, "-O1")), gpu)

    def _call_now(self, binding: Binding, addresses: Sequence[int]) -> None:
        _run(binding, addresses, [])


def run(binding: Binding, tensors: Sequence[Tensor | None]) -> None:
    traffic = [Traffic.of(name, t) for name, t in zip(binding.tensors, tensors, strict=True) if t is not None]
    _run(binding, [0 if tensor is None else tensor.data_ptr() for tensor in tensors], traffic)


def _run(binding: Binding, addresses: Sequence[int], traffic: Sequence[Traffic]) -> None:
    extents = np.array([(one.start, one.stop, 0, 0) for one in traffic], np.int64).reshape(-1, 4)
    with _lock:
        limits = (next(conditions.seeds), binding.library.gpu.processors, conditions.cooperative_limit)
        session = np.array([*limits, conditions.cluster_limit, len(extents), extents.ctypes.data, 0, 0], np.int64)
        machine().dgm_emulator_begin(ctypes.c_void_p(session.ctypes.data))
        if error := binding.call(0, addresses):
            raise EmulationError(f"{error} (seed {session[0]})")
    for one, extent in zip(traffic, extents.tolist(), strict=True):
        one.read, one.written = extent[2:]
    if extents[:, 2:].any():
        note(Record(f"cuda {binding.name}", int(session[-1]), {one.name: one for one in traffic}, int(session[-2])))
