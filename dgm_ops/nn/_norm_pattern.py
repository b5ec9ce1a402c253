"""The fused pattern around one norm: an activation before it, after it, or both."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._activations import NO_ACTIVATION, PRELU, Fused
from .._dispatch.dispatcher import call
from .._ops.norm.op import NO_OPERANDS, Operands
from ._children import activation_after
from ._norm import NORMS, TAKE_OPERANDS, NormCall


class NormPattern(NamedTuple):
    call: NormCall
    norm: int | None  # its index among the layers. None if there is only a convolution's bias and an activation.
    end: int  # the index of the first layer left to run

    def run(self, layers: Sequence[Any], x: Tensor, operands: Operands = NO_OPERANDS) -> Tensor | None:
        """Return None if it maps its output, and x is not a batch of its images."""
        settings = self.call.op.norm
        if settings.activation == PRELU:
            operands = operands._replace(alpha=layers[self.end - 1].weight)
        if self.norm is None:
            return call(self.call.op, x, *operands, None, None, None, None, None)[0]
        module = layers[self.norm]
        if settings.maps and (x.dim() != 4 or x.shape[1] != module.num_features):
            return None
        return NORMS[type(module)].run(module, self.call, x, operands)

    def modulated(self, unit: float) -> "NormPattern":
        return self._replace(call=self.call._replace(op=self.call.op.with_modulation(unit)))


def match_norm(layers: Sequence[Any], index: int, before: Fused = NO_ACTIVATION) -> NormPattern:
    """Match the norm that stands at `index`, and the activation after it."""
    kind = type(layers[index])
    after, end = activation_after(layers, index, prelu=kind in TAKE_OPERANDS)
    return NormPattern(NORMS[kind].read(layers[index], after, before), index, end)
