"""The convolution block as one module."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from .._activations import check_activation, module_for
from ._sequential import Sequential


class ConvBnAct2d(Sequential):
    """Conv2d, BatchNorm2d and an activation (None, or a name that `dgm_ops.functional` takes), run as one op.

    They are its children 0, 1 and 2, so it loads the checkpoint of a `torch.nn.Sequential` of the three. `weight` and
    `bias` are the convolution's, for initialisers that look for "Conv" in the class name.
    """

    __jit_unused_properties__ = ["weight", "bias"]  # noqa: RUF012

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | str = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = False,
        padding_mode: str = "zeros",
        *,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        activation: str | None = "leaky_relu",
        negative_slope: float = 0.01,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_activation(activation)
        mode: Any = padding_mode
        super().__init__(
            nn.Conv2d(
                in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, mode, device, dtype
            ),
            nn.BatchNorm2d(out_channels, eps, momentum, device=device, dtype=dtype),
            module_for(activation, negative_slope).to(device, dtype),
        )

    @property
    def weight(self) -> Tensor:
        return self[0].weight

    @property
    def bias(self) -> Tensor | None:
        return self[0].bias

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            setattr(self[0], name, value)
        else:
            super().__setattr__(name, value)

    def __getitem__(self, index: slice | int) -> Any:
        if isinstance(index, slice):
            return Sequential(OrderedDict(list(self._modules.items())[index]))
        return super().__getitem__(index)
