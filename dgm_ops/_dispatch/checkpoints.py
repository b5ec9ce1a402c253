"""A checkpoint's recomputation takes the routes of its forward, because each route saves other tensors.

`backends`, a tuning table or a hook may have come or gone in between.
"""

import collections
import dataclasses
import weakref
from typing import Any

from .. import _compat
from .plan import Choice, Op


@dataclasses.dataclass
class _Record:
    calls: list[tuple[Op, Choice]] = dataclasses.field(default_factory=list)  # of the forward
    positions: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)  # by recomputation
    reordered: bool = False


_records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()


def pinned(op: Op, choice: Choice) -> Choice:
    """Note the choice in a checkpoint's forward, and return forward's in its recomputation.

    Its route lets the checkpoint recompute the statistics too. Spectral norm gives the recomputation another input.
    """
    checkpoint, recomputation = _compat.checkpointed_call()
    if checkpoint is None:
        return choice
    record = _records.setdefault(checkpoint, _Record())
    if recomputation is None:
        if hasattr(choice.route, "recomputed"):
            choice = choice._replace(route=choice.route._replace(recomputed=True))
        record.calls.append((op, choice))
        return choice
    position = record.positions[recomputation]
    record.positions[recomputation] += 1
    if position < len(record.calls) and record.calls[position][0] == op:
        return record.calls[position][1]
    return Choice("torch", None)  # The op was not there in forward, so its layers ran on PyTorch.


def may_reorder() -> bool:
    """Return whether a norm may run after later layers. A recomputation must keep the order of its forward."""
    checkpoint, recomputation = _compat.checkpointed_call()
    if checkpoint is None:
        return True
    record = _records.setdefault(checkpoint, _Record())
    record.reordered |= recomputation is None
    return record.reordered
