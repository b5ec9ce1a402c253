"""Bad input raises what stock PyTorch raises, launches nothing, and changes no buffer that stock leaves alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import dgm_ops
from dgm_ops._check.parity import twin
from tests.support import emulated

ones = torch.ones


def conv_block(*args, features=4, **options):
    return nn.Sequential(nn.Conv2d(*args, **options), nn.BatchNorm2d(features), nn.ReLU())


def changed(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


MODULES = {
    "batch norm, 3-D": (nn.BatchNorm2d(4), ones(2, 4, 5)),
    "batch norm, channels": (nn.BatchNorm2d(4), ones(2, 3, 5, 5)),
    "batch norm, one value": (nn.BatchNorm2d(4), ones(1, 4, 1, 1)),
    "batch norm, half parameters": (nn.BatchNorm2d(4).half(), ones(2, 4, 5, 5)),
    "batch norm, negative eps": (nn.BatchNorm2d(4, eps=-1.0), ones(2, 4, 5, 5)),
    "batch norm, one buffer": (changed(nn.BatchNorm2d(4).eval(), running_var=None), ones(2, 4, 5, 5)),
    "batch norm, a list": (nn.BatchNorm2d(4), [1.0]),
    "instance norm, 2-D": (nn.InstanceNorm2d(4), ones(4, 5)),
    "instance norm, 1x1": (nn.Sequential(nn.InstanceNorm2d(4), nn.ReLU()), ones(2, 4, 1, 1)),
    "instance norm, channels": (nn.Sequential(nn.InstanceNorm2d(4, affine=True), nn.ReLU()), ones(2, 3, 5, 5)),
    "batch norm 1d, 4-D": (nn.BatchNorm1d(4), ones(2, 4, 5, 5)),
    "batch norm 1d, one sample": (nn.Sequential(nn.ReLU(), nn.BatchNorm1d(4)), ones(1, 4)),
    "batch norm 3d, 4-D": (nn.Sequential(nn.BatchNorm3d(4), nn.ReLU()), ones(2, 4, 5, 5)),
    "sync batch norm, 1-D": (nn.SyncBatchNorm(4), ones(4)),
    "sync batch norm, no channels": (nn.SyncBatchNorm(4), ones(2, 0, 3)),
    "instance norm 1d, 4-D": (nn.Sequential(nn.InstanceNorm1d(4), nn.ReLU()), ones(2, 4, 5, 5)),
    "instance norm 3d, one voxel": (nn.InstanceNorm3d(4), ones(2, 4, 1, 1, 1)),
    "group norm, 1-D": (nn.GroupNorm(2, 4), ones(4)),
    "group norm, channels": (nn.GroupNorm(2, 4), ones(2, 6, 5)),
    "group norm, uneven groups": (nn.GroupNorm(2, 4, affine=False), ones(2, 3, 5)),
    "group norm, one value": (nn.GroupNorm(4, 4), ones(1, 4, 1)),
    "group norm, half parameters": (nn.GroupNorm(2, 4).half(), ones(2, 4, 5)),
    "layer norm, shape": (nn.LayerNorm([4, 5]), ones(2, 5, 4)),
    "layer norm, too few axes": (nn.LayerNorm([4, 5], elementwise_affine=False), ones(5)),
    "layer norm, no axes": (nn.LayerNorm([]), ones(2, 5)),
    "layer norm, flat weight": (changed(nn.LayerNorm([4, 5]), weight=nn.Parameter(ones(20))), ones(2, 4, 5)),
    "conv, channels": (conv_block(3, 4, 3), ones(2, 2, 5, 5)),
    "conv, small image": (conv_block(3, 4, 7), ones(2, 3, 5, 5)),
    "conv, dtype": (conv_block(3, 4, 3), ones(2, 3, 5, 5).half()),
    "conv, one value": (conv_block(3, 4, 3), ones(1, 3, 3, 3)),
    "conv, norm of another size": (conv_block(3, 4, 3, features=5), ones(2, 3, 5, 5)),
    "conv, unbatched": (conv_block(3, 4, 3), ones(3, 5, 5)),
    "conv, negative padding": (conv_block(3, 4, 1, padding=-1), ones(2, 3, 5, 5)),
    "conv, zero stride": (conv_block(3, 4, 1, stride=0), ones(2, 3, 5, 5)),
    "conv, reflection too wide": (nn.Sequential(nn.ReflectionPad2d(5), nn.Conv2d(3, 4, 3)), ones(2, 3, 5, 9)),
    "conv, output padding": (nn.Sequential(nn.ConvTranspose2d(3, 4, 3, 2, 0, 2)), ones(2, 3, 5, 5)),
    "conv, transposed to nothing": (nn.Sequential(nn.ConvTranspose2d(3, 4, 1, padding=4)), ones(2, 3, 5, 5)),
    "conv, transposed channels": (nn.Sequential(nn.ConvTranspose2d(3, 4, 3)), ones(2, 4, 5, 5)),
    "conv, instance norm of one value": (
        nn.Sequential(nn.Conv2d(3, 4, 5), nn.InstanceNorm2d(4)),
        ones(2, 3, 5, 5),
    ),
    "conv, aligned nearest": (
        nn.Sequential(nn.Upsample(None, 2, "nearest", True), nn.Conv2d(3, 4, 1)),
        ones(2, 3, 5, 5),
    ),
    "conv, device": (conv_block(3, 4, 3), ones(2, 2, 5, 5, device="meta")),
    "lstm, features": (nn.LSTM(3, 4), ones(5, 2, 4)),
    "lstm, 4-D": (nn.LSTM(3, 4), ones(1, 5, 2, 3)),
    "lstm, no steps": (nn.LSTM(3, 4), ones(0, 2, 3)),
    "lstm, dtype": (nn.LSTM(3, 4), ones(5, 2, 3).half()),
    "lstm, token ids": (nn.LSTM(3, 4), ones(5, 2, 3).long()),
    "lstm, state's batch": (nn.LSTM(3, 4), ones(5, 2, 3), (ones(1, 3, 4), ones(1, 3, 4))),
    "lstm, state's layers": (nn.LSTM(3, 4, 2), ones(5, 2, 3), (ones(2, 2, 4), ones(1, 2, 4))),
    "lstm, state's rank": (nn.LSTM(3, 4), ones(5, 2, 3), (ones(2, 4), ones(2, 4))),
    "lstm, state's dtype": (nn.LSTM(3, 4), ones(5, 2, 3), (ones(1, 2, 4).double(), ones(1, 2, 4).double())),
    "lstm, h alone": (nn.LSTM(3, 4), ones(5, 2, 3), ones(1, 2, 4)),
    "lstm, c missing": (nn.LSTM(3, 4), ones(5, 2, 3), (ones(1, 2, 4), None)),
    "lstm, one direction's state": (nn.LSTM(3, 4, bidirectional=True), ones(5, 2, 3), (ones(1, 2, 4),) * 2),
    "gru, features": (nn.GRU(3, 4), ones(5, 2, 4)),
    "gru, a pair of states": (nn.GRU(3, 4), ones(5, 2, 3), (ones(1, 2, 4),) * 2),
    "gru, packed features": (nn.GRU(3, 4), pack_sequence([ones(5, 4)])),
    "gru, packed state's batch": (nn.GRU(3, 4), pack_sequence([ones(5, 3)]), ones(1, 2, 4)),
    "rnn, state's size": (nn.RNN(3, 4), ones(5, 2, 3), ones(1, 2, 5)),
    "rnn, batched state for unbatched input": (nn.RNN(3, 4), ones(5, 3), ones(1, 1, 4)),
}


def raised(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.type, str(caught.value)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("allowed", [("cuda", "triton"), ("cuda", "triton", "torch")], ids="+".join)
def test_modules(name, allowed):
    stock, *inputs = MODULES[name]
    stock, ours = copy.deepcopy(stock), twin(stock)
    with emulated() as launches, dgm_ops.backends(*allowed):
        assert raised(ours, *inputs) == raised(stock, *inputs)
    assert launches == []
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
@pytest.mark.parametrize(
    "args",
    [
        (ones(4), None, None, None, None, True),
        (ones(2, 4, 3), None, None, None, None, False),
        (ones(2, 4, 3), None, None, ones(3), None, True),
        (ones(2, 4, 3), ones(4), None, None, None, True),
    ],
    ids=["1-D", "nothing to normalise by", "short weight", "mean without variance"],
)
def test_functions(name, args):
    with emulated() as launches, dgm_ops.backends("triton"):
        assert raised(getattr(dgm_ops.functional, name), *args) == raised(getattr(F, name), *args)
    assert launches == []


@pytest.mark.parametrize(
    "options", [{"stride": 1.5}, {"padding": "full"}, {"padding": "same", "stride": 2}, {"groups": 2}]
)
def test_convolution_arguments(options):
    x, weight = ones(2, 3, 5, 5), ones(4, 3, 3, 3)
    with emulated(), dgm_ops.backends("triton"):
        error = raised(lambda: dgm_ops.functional.conv_bn_act(x, weight, **options))
    assert error[0] == raised(lambda: F.conv2d(x, weight, **options))[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda: dgm_ops.functional.instance_norm(ones(2, 3, 4), activation="swish"),
        lambda: dgm_ops.nn.ConvBnAct2d(3, 4, 3, activation="swish"),
    ],
)
def test_an_unknown_activation_is_named(call):
    with pytest.raises(ValueError, match=r"'relu', 'leaky_relu'.*got 'swish'"):
        call()
