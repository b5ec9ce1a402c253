import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dgm_ops
from dgm_ops._check.conditions import tf32
from dgm_ops._check.parity import twin
from tests.support import DEVICE, assert_same_behaviour, data, ops_run, prepared

CONV, NORM = "conv_block_forward", "norm_forward"


class OwnConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) * 2


class OwnNorm(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) + 1


def conv():
    return nn.Conv2d(4, 4, 3, padding=1)


def check(stock, expected_ops, change=lambda module: None):
    """The same results as stock, by exactly these ops among ours and the ones that they replace."""
    ours, x = twin(prepared(stock)), data(3, 4, 6, 6)

    def scenario(module):
        change(module)
        torch.manual_seed(1)
        with dgm_ops.backends("triton"), ops_run() as names:
            y = module(x * 1)
        if module is ours:
            watched = (CONV, NORM, "convolution", "relu", "leaky_relu", "relu_")
            seen = [name.split("_")[0] if name.startswith(("upsample", "reflection")) else name for name in names]
            assert [name for name in seen if name in (*watched, "upsample", "reflection")] == expected_ops
        return y, torch.autograd.grad(y.square().mean(), [x, *module.parameters()]), module.state_dict()

    with tf32(False):
        assert_same_behaviour(stock, ours, scenario)


SHARED, UP, PAD = nn.LeakyReLU(0.3), nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1)
PATTERNS = {
    "block": ([conv(), nn.BatchNorm2d(4), nn.ReLU(inplace=True)], [CONV]),
    "our norms": ([conv(), dgm_ops.nn.BatchNorm2d(4), SHARED, dgm_ops.nn.InstanceNorm2d(4), SHARED], [CONV, NORM]),
    "no activation": ([conv(), nn.BatchNorm2d(4), nn.Tanh()], [CONV]),
    "through Identity": ([conv(), nn.Identity(), nn.BatchNorm2d(4), nn.Identity(), nn.ReLU()], [CONV]),
    "stops at Dropout": ([nn.BatchNorm2d(4), nn.Dropout(0.2), nn.ReLU()], [NORM, "relu"]),
    "instance norm after a convolution": ([conv(), nn.InstanceNorm2d(4), nn.ReLU()], [CONV]),
    "activation first": ([conv(), nn.LeakyReLU(), nn.BatchNorm2d(4)], [CONV]),
    "activation on both sides": ([SHARED, nn.Identity(), nn.GroupNorm(2, 4), nn.ReLU()], [NORM]),
    "activation between norms": ([nn.LayerNorm(6), nn.ReLU(), nn.LayerNorm([4, 6, 6])], [NORM, NORM]),
    "in place after a convolution": ([conv(), nn.ReLU(inplace=True), nn.GroupNorm(2, 4)], [CONV, NORM]),
    "in place on the caller's tensor": ([nn.ReLU(inplace=True), nn.BatchNorm2d(4)], ["relu_", NORM]),
    "in place on a view": ([nn.Flatten(2), nn.ReLU(inplace=True), nn.BatchNorm1d(4)], ["relu_", NORM]),
    "after Linear": ([nn.Flatten(), nn.Linear(144, 5), nn.LeakyReLU(0.1, True), nn.LayerNorm(5), SHARED], [NORM]),
    "volumes": ([nn.Unflatten(3, (2, 3)), nn.BatchNorm3d(4), SHARED, nn.InstanceNorm3d(4), SHARED], [NORM, NORM]),
    "two activations": ([nn.BatchNorm2d(4), nn.LeakyReLU(), nn.ReLU()], [NORM, "relu"]),
    "leading in-place activation": ([nn.ReLU(inplace=True), conv(), nn.BatchNorm2d(4)], ["relu_", CONV]),
    "subclass of Conv2d": ([OwnConv(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()], ["convolution", NORM]),
    "subclass of BatchNorm2d": ([conv(), OwnNorm(4), nn.ReLU()], [CONV, "relu"]),
    "transposed": ([nn.ConvTranspose2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU()], [CONV]),
    "no norm": ([conv(), SHARED, conv(), nn.Tanh()], [CONV, CONV]),
    "everything": ([UP, nn.Identity(), PAD, conv(), SHARED, nn.InstanceNorm2d(4), nn.ReLU()], [CONV]),
    "the older upsamplers": (
        [nn.UpsamplingNearest2d(scale_factor=2), conv(), nn.UpsamplingBilinear2d(scale_factor=(2, 2)), conv()],
        [CONV, CONV],
    ),
    "nearest-exact": ([nn.Upsample(scale_factor=2, mode="nearest-exact"), conv()], [CONV]),
    "upsampling by 3": ([nn.Upsample(scale_factor=3), PAD, conv()], ["upsample", CONV]),
    "upsampling to a size": ([nn.Upsample(size=12), conv()], ["upsample", CONV]),
    "bicubic": ([nn.Upsample(scale_factor=2, mode="bicubic"), conv()], ["upsample", CONV]),
    "padding before upsampling": ([PAD, UP, conv()], ["reflection", CONV]),
    "two reflections": ([UP, PAD, nn.Conv2d(4, 4, 3, 1, 1, padding_mode="reflect")], ["upsample", "reflection", CONV]),
    "a reflection that crops": ([nn.ReflectionPad2d((1, -1, 0, 0)), conv()], ["reflection", CONV]),
    "upsampling, then replication": ([UP, nn.Conv2d(4, 4, 3, 1, 1, padding_mode="replicate")], ["upsample", CONV]),
    "upsampling before a transposed layer": ([UP, nn.ConvTranspose2d(4, 4, 2)], ["upsample", CONV]),
    "upsampling last": ([conv(), UP], [CONV, "upsample"]),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(name):
    children, expected_ops = PATTERNS[name]
    check(copy.deepcopy(nn.Sequential(*children)), expected_ops)


def block():
    return nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU())


@pytest.mark.parametrize(
    ("child", "expected_ops"), [(0, ["convolution", NORM]), (1, [CONV, "relu"]), (2, [CONV, "relu"])]
)
@pytest.mark.parametrize("kind", ["forward", "pre", "backward", "patched"])
def test_a_watched_child_is_called_and_the_rest_fuses(child, expected_ops, kind):
    def watch(module):
        target, forward = module[child], module[child].forward
        if kind == "forward":
            target.register_forward_hook(lambda _, __, y: y * 2)
        elif kind == "pre":
            target.register_forward_pre_hook(lambda _, args: args[0] + 1)
        elif kind == "backward":
            target.register_full_backward_hook(lambda _, grads, __: (grads[0] * 2,))
        else:
            target.forward = lambda x: forward(x) * 2

    check(block(), expected_ops, watch)


@pytest.mark.parametrize(("child", "expected_ops"), [(0, ["upsample", CONV]), (1, ["upsample", "reflection", CONV])])
def test_a_watched_child_before_the_convolution(child, expected_ops):
    stock = copy.deepcopy(nn.Sequential(UP, PAD, conv()))
    check(stock, expected_ops, lambda module: module[child].register_forward_hook(lambda _, __, y: y * 2))


def test_a_replaced_conv_forward_is_called():
    def tile_seamlessly(module):
        module[0]._conv_forward = lambda x, *weights: F.conv2d(F.pad(x, (1,) * 4, mode="circular"), *weights)

    check(block(), ["convolution", NORM], tile_seamlessly)


def test_a_forward_replaced_on_the_class_is_called(monkeypatch):
    forward = nn.Conv2d.forward
    monkeypatch.setattr(nn.Conv2d, "forward", lambda self, x: forward(self, x) * 2)
    check(block(), ["convolution", NORM])


def test_a_layers_settings_may_be_lists():
    check(block(), [CONV], lambda module: vars(module[0]).update(stride=[2, 1], padding=[0, 1], dilation=[1, 2]))


def test_a_hook_keeps_what_an_in_place_activation_does_to_its_tensor():
    ours, seen = twin(prepared(nn.Sequential(conv(), nn.ReLU(inplace=True), nn.BatchNorm2d(4)))), []
    ours[0].register_forward_hook(lambda _, __, y: seen.append(y))
    ours(data(2, 4, 5, 5))
    assert seen[0].min() == 0


def test_global_hooks_see_every_child():
    seen = []
    ours = twin(prepared(block()))
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module).__name__)):
        ours(data(2, 4, 5, 5))
    assert seen == ["Conv2d", "BatchNorm2d", "ReLU", "Sequential"]


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_runs_once_per_call(wrap):
    check(block(), [CONV], lambda module: (torch.manual_seed(2), wrap(module[0])))


def test_the_norms_own_mode_decides():
    check(block(), [CONV], lambda module: module[1].eval())


def test_children_swapped_after_a_call(kernels_only, full_precision):
    ours, x = twin(prepared(block())), data(2, 4, 5, 5)
    assert ours(x).min() == 0
    ours[2] = nn.LeakyReLU(0.5)
    assert ours(x).min() < 0
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(ours).eval()
    torch.testing.assert_close(converted(x), nn.Sequential(*converted)(x))


def test_values_that_are_not_images_pass_through():
    ours = dgm_ops.nn.Sequential(nn.Flatten(2), dgm_ops.nn.LSTM(25, 3), nn.Identity()).to(DEVICE)
    output, (h_n, _) = ours(data(2, 4, 5, 5))
    assert torch.equal(output[-1], h_n[0])


class TestConvBnAct2d:
    @pytest.mark.parametrize(
        ("activation", "child"), [("leaky_relu", nn.LeakyReLU(0.3)), ("relu", nn.ReLU()), (None, nn.Identity())]
    )
    def test_is_the_stock_three(self, activation, child, kernels_only):
        geometry = (4, 6, 3, 2, 1, 1, 1, True, "reflect")
        torch.manual_seed(1)
        stock = nn.Sequential(nn.Conv2d(*geometry), nn.BatchNorm2d(6, 0.1, 0.5), child).to(DEVICE)
        torch.manual_seed(1)
        ours = dgm_ops.nn.ConvBnAct2d(*geometry, eps=0.1, momentum=0.5, activation=activation, negative_slope=0.3)
        torch.testing.assert_close(ours.to(DEVICE).state_dict(), stock.state_dict(), rtol=0, atol=0)
        ours.load_state_dict(prepared(stock).state_dict())
        x = data(3, 4, 7, 7)
        with tf32(False):
            assert_same_behaviour(stock, ours, lambda module: (module(x), module.state_dict()))

    def test_initialisers_that_match_the_class_name(self):
        def initialise(module):
            if "Conv" in type(module).__name__:
                nn.init.constant_(module.weight.data, 0.25)
                assert module.bias is None

        ours = dgm_ops.nn.ConvBnAct2d(2, 3, 1)
        initialise(ours)
        assert ours[0].weight.eq(0.25).all()
        ours.bias = nn.Parameter(torch.ones(3))
        assert ours[0].bias is ours.bias
        assert "0.bias" in ours.state_dict()

    def test_a_slice_is_a_sequential(self):
        ours = dgm_ops.nn.ConvBnAct2d(2, 3, 1)
        assert type(ours[:2]) is dgm_ops.nn.Sequential
        assert list(ours[1:].named_children()) == [("1", ours[1]), ("2", ours[2])]

    def test_copies_and_pickles(self, kernels_only):
        ours, x, stream = prepared(dgm_ops.nn.ConvBnAct2d(2, 3, 1)), data(2, 2, 4, 4), io.BytesIO()
        expected = ours(x)
        torch.save(ours, stream)
        stream.seek(0)
        for other in (copy.deepcopy(ours), torch.load(stream, weights_only=False)):
            assert other.weight is not ours.weight
            assert torch.equal(other(x), expected)
