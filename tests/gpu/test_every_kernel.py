"""Each kernel once, on shapes with ragged edges: few enough launches for compute-sanitizer."""

import pytest
import torch
from torch import nn

import dgm_ops
from dgm_ops._check.cases import Case, conv_block, norm_block, packed, recurrent
from dgm_ops._check.conditions import tf32
from dgm_ops._check.parity import twin
from tests.rnn.support import exchanging
from tests.support import DEVICE, both_layouts, first

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels_only")]

CASES = [
    conv_block((3, 20), 3, 2, 3, 21, bias=True),
    conv_block((24, 40), 3, 1, 3, 24),
    conv_block((24, 16), 3, 1, 2, 19, upsampling="bilinear"),
    conv_block((24, 3), 5, 2, 3, 9, transposed=True, output_padding=1, norm=None, bias=True),
    conv_block((20, 8), 3, 1, 2, 67, upsampling="bilinear", reflection=1, norm="instance"),
    norm_block("group", (3, 96, 5, 7), 0.2),
    Case("leading", lambda: nn.Sequential(nn.SiLU(), nn.Conv2d(24, 16, 3), nn.GELU()), (2, 24, 19, 19)),
    norm_block("layer", (3, 5, 45, 47), 0.2),
    recurrent("lstm", 7, 51, 1, 3, 11),
    recurrent("relu", 7, 51, 1, 1, 3),
    packed(recurrent("gru", 65, 128, 1, 30, 9, bidirectional=True)),
]

NORMS = [
    norm_block("batch", (5, 36, 33, 35), 0.2),
    norm_block("batch", (5, 40, 32, 36), 0.2, before=True),
    norm_block("instance", (3, 5, 7, 9), 0),
    norm_block("group", (3, 96, 6, 6), None, silu=True, modulated=True),
    Case("tracking", lambda: nn.InstanceNorm2d(3, affine=True, track_running_stats=True), (2, 3, 130, 131)),
    Case("prelu", lambda: nn.Sequential(nn.BatchNorm2d(8), nn.PReLU(8)), (5, 8, 33, 36)),
]


def check_finite(case, dtype, channels_last=False):
    stock, x = case.make(dtype, DEVICE, channels_last)
    ours = twin(stock).to(DEVICE)  # Makes recurrent weights views of one buffer, which need not be aligned.
    y = first(ours(x))
    gradients = torch.autograd.grad(y, [x, *ours.parameters()], torch.randn_like(y))
    with torch.no_grad():
        inferred = first(ours.eval()(x))
    assert all(tensor.isfinite().all() for tensor in (y, inferred, *gradients))


@pytest.mark.parametrize(
    ("dtype", "channels_last", "rounded"),
    [(torch.float32, False, True), (torch.float32, True, False), (torch.bfloat16, True, True)],
)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_results_are_finite(case, dtype, channels_last, rounded):
    with tf32(rounded):
        check_finite(case, dtype, channels_last)


@both_layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("case", NORMS, ids=lambda case: case.name)
def test_norms_on_each_backend(case, backend, dtype, channels_last):
    with dgm_ops.backends(backend):
        check_finite(case, dtype, channels_last)


@both_layouts
@pytest.mark.parametrize("case", [CASES[0], *CASES[4:6], *NORMS[:3:2], NORMS[-1]], ids=lambda case: case.name)
def test_second_derivatives(case, channels_last):
    stock, x = case.make(torch.float32, DEVICE, channels_last)
    ours = twin(stock)
    leaves = [x, *ours.parameters()]
    firsts = torch.autograd.grad(ours(x).sin().sum(), leaves, create_graph=True)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(sum(g.sin().sum() for g in firsts), leaves))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "case",
    [packed(recurrent("gru", 7, 141, 1, 52, 11, bidirectional=True)), recurrent("lstm", 7, 1150, 1, 2, 9)],
    ids=lambda case: case.name,
)
def test_cooperating_blocks(case, dtype):
    with exchanging("ring"):
        check_finite(case, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_clusters(dtype):
    """The messages go round the slots. A GPU without clusters takes the ring."""
    check_finite(packed(recurrent("gru", 7, 141, 1, 10, 11, bidirectional=True)), dtype)
