"""A captured step, replayed on new data, does what an eager step does."""

import copy

import pytest
import torch

from dgm_ops._check.cases import norm_block, packed, recurrent
from dgm_ops._check.conditions import setting
from dgm_ops._check.parity import twin
from dgm_ops._check.timing import captured
from tests.blocks import Reader
from tests.fuse.support import image, pair
from tests.gpu.sizes import sized
from tests.rnn.support import exchanging
from tests.support import every_op, first, small

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels_only")]


def check_replay(ours, x):
    eager, outputs = copy.deepcopy(ours), {}

    def step(module):
        outputs.pop(module, None)
        y = first(module(x))
        outputs[module] = y.detach(), *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])

    with setting(torch.backends.cudnn, "deterministic", True):
        replay = captured(lambda: step(ours))
        eager.load_state_dict(ours.state_dict())
        for _ in range(3):
            x.data.normal_(0.5)
            replay()
            step(eager)
            torch.testing.assert_close([outputs[ours], ours.state_dict()], [outputs[eager], eager.state_dict()])


@pytest.mark.stand_in
@pytest.mark.slow
@every_op
@pytest.mark.parametrize("momentum", [0.1, None])
def test_replay_on_new_data(op, momentum):
    _, ours, x = small(op)
    if op != "lstm":
        ours[-2].momentum = momentum
    check_replay(ours, x)


def test_replay_of_a_fused_model():
    check_replay(pair(Reader())[1], image())


@pytest.mark.parametrize(
    "case",
    [
        norm_block("batch", (64, sized(64, 2), 32, 32), 0),
        recurrent("lstm", 65, 512, 2, *sized((60, 20), (3, 9))),
        packed(recurrent("gru", 7, 256, 1, *sized((20, 50), (4, 9)))),
    ],
    ids=lambda case: case.name,
)
def test_replay_of_cooperating_blocks(case):
    """The LSTM takes a cluster where there is one. The GRU's ring must be refilled in every replay."""
    stock, x = case.make(torch.float32, "cuda")
    with exchanging("ring" if "gru" in case.name else None):
        check_replay(twin(stock), x)
