"""Each activation after a norm, as a module or a function, in place or not, is part of the norm's op."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fuse.support import NORM, assert_same_step, image, pair
from tests.support import ops_run

pytestmark = pytest.mark.usefixtures("full_precision", "kernels_only")


class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.norm, self.act = nn.GroupNorm(2, 4), act


class Calls(Block):
    def forward(self, x):
        return self.act(self.norm(x))


class CallsInPlace(Block):
    def forward(self, x):
        return self.act(self.norm(x), inplace=True)


class CallsWithAlpha(Block):
    def forward(self, x):
        return self.act(self.norm(x), alpha=0.7)


class CallsWithSlope(Block):
    def forward(self, x):
        return self.act(self.norm(x), negative_slope=0.3)


class CallsApproximately(Block):
    def forward(self, x):
        return self.act(self.norm(x), approximate="tanh")


class CallsWithWeight(Block):
    def forward(self, x):
        return F.prelu(self.norm(x), self.act.weight)


SPELLINGS = [
    *((Calls, act) for act in (F.relu, F.relu6, F.hardswish, F.silu, F.gelu, F.mish, torch.relu, torch.relu_)),
    *((CallsInPlace, act) for act in (F.relu, F.relu6, F.hardswish, F.silu, F.mish, F.elu, F.leaky_relu)),
    *((CallsWithAlpha, act) for act in (F.elu, F.elu_)),
    *((CallsWithSlope, act) for act in (F.leaky_relu, F.leaky_relu_)),
    *((Calls, kind(inplace=True)) for kind in (nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, nn.Mish, nn.ELU)),
    (CallsApproximately, F.gelu),
    (CallsWithWeight, nn.PReLU(4)),
]


@pytest.mark.parametrize(("block", "act"), SPELLINGS, ids=lambda one: getattr(one, "__name__", type(one).__name__))
def test_it_is_one_op_with_the_same_gradients(block, act):
    stock, ours = pair(block(act))
    x = image()
    assert_same_step(stock, ours, x)
    with ops_run() as names:
        ours(x)
    assert [name for name in names if name != "detach"] == [NORM]
