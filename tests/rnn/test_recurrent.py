"""torch's contract for LSTM, GRU and RNN, on each kind of kernel."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dgm_ops
from dgm_ops._check.cases import Packed, recurrent_layer
from dgm_ops._check.conditions import tf32
from dgm_ops._check.parity import twin
from tests.rnn.support import both_backends, every_cell, every_route, layer, state_for
from tests.support import DEVICE, assert_parity, assert_same_behaviour, data, emulated, every_dtype, ops_run


@every_route
@every_dtype
@pytest.mark.parametrize("cell", [pytest.param("lstm", marks=pytest.mark.wheel), "gru", "tanh", "relu"])
def test_parity(cell, dtype, backend, hidden):
    stock = layer(cell, 7, hidden, 2, dtype=dtype)
    assert_parity(stock, data(4, 11, 7, dtype=dtype), state_for(stock, 11), backends=[backend])


@both_backends
@every_dtype
@pytest.mark.parametrize("hidden", [1, 16, 51, 128])
def test_hidden_sizes_of_one_block(hidden, dtype, backend):
    stock = layer("lstm", 7, hidden, dtype=dtype)
    assert_parity(stock, data(5, 11, 7, dtype=dtype), state_for(stock, 11), backends=[backend])


@pytest.mark.parametrize(
    ("cell", "hidden", "dtype"),
    [
        ("lstm", 129, torch.float32),
        ("lstm", 512, torch.bfloat16),
        ("gru", 650, torch.float16),
        ("lstm", 1150, torch.float32),
        ("lstm", 1536, torch.float16),
    ],
    ids=str,
)
@pytest.mark.slow
def test_hidden_sizes_of_a_block_group(cell, hidden, dtype):
    """The last two keep part of their weights in shared memory."""
    stock = layer(cell, 5, hidden, dtype=dtype)
    assert_parity(stock, data(2, 3, 5, dtype=dtype), state_for(stock, 3), backends=["cuda"])


@every_cell
@pytest.mark.parametrize("hidden", [5, 128])
def test_full_float32_with_tf32_off(cell, hidden):
    stock = layer(cell, 33, hidden)
    with tf32(False):
        assert_parity(stock, data(4, 3, 33), state_for(stock, 3))


@every_route
def test_relu_units_that_switch_on_and_off(backend, hidden):
    stock = recurrent_layer("relu", 1, hidden).to(DEVICE)
    stock.weight_ih_l0.data.sign_().mul_(3)
    stock.weight_hh_l0.data *= 0.2
    assert_parity(stock, torch.randn(6, 3, 1, device=DEVICE).sign().requires_grad_(), backends=[backend])


@every_route
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_bidirectional(cell, backend, hidden):
    stock = layer(cell, 6, hidden, 2, bidirectional=True)
    assert_parity(stock, data(3, 3, 6), state_for(stock, 3), backends=[backend])


@every_route
@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
@pytest.mark.parametrize(
    ("lengths", "options"),
    [([5, 5, 4, 2, 2, 2, 2, 2, 1, 1], {}), ([1, 4, 2, 4, 1, 1, 3, 1, 1], {"bidirectional": True})],
    ids=["sorted", "unsorted and bidirectional"],
)
def test_packed(lengths, options, cell, backend, hidden):
    stock = layer(cell, 6, hidden, **options)
    assert_parity(Packed(stock, lengths), data(sum(lengths), 6), state_for(stock, len(lengths)), backends=[backend])


@both_backends
def test_packed_stacks_without_states(backend):
    stock = layer("lstm", 6, 20, 2, bidirectional=True, batch_first=True)
    assert_parity(Packed(stock, [2, 4, 3]), data(9, 6), backends=[backend])


@both_backends
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("options", [{"bias": False}, {"batch_first": True}, {"num_layers": 3}], ids=str)
@pytest.mark.parametrize("shape", [(4, 3, 6), (1, 1, 6), (5, 6)], ids=str)
def test_options_without_states(options, shape, cell, backend):
    assert_parity(layer(cell, 6, 20, **options), data(*shape), backends=[backend])


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_unbatched_input_with_states(batch_first, cell):
    stock = layer(cell, 6, 20, 2, batch_first=batch_first)
    assert_parity(stock, data(5, 6), state_for(stock, None))


@every_route
@pytest.mark.parametrize("order", [0, 1])
def test_eval_mode(order, backend, hidden):
    stock = layer("lstm", 6, hidden, 2, dropout=0.5).eval()
    assert_parity(stock, data(4, 3, 6), state_for(stock, 3), order=order, backends=[backend])


@every_cell
@pytest.mark.parametrize(("dtype", "batch", "given"), [(torch.float32, 1, True), (torch.bfloat16, 8, False)], ids=str)
def test_sampling_is_one_launch_for_each_layer(cell, dtype, batch, given):
    stock = layer(cell, 45, 20, 2, dtype=dtype, device="cpu")
    with emulated() as launches:
        x = data(1, batch, 45, dtype=dtype, device="cpu")
        assert_parity(stock, x, *[state_for(stock, batch)] * given, order=0)
    assert [launch.kernel for launch in launches] == ["cuda single_step"] * 2


@both_backends
def test_a_long_sequence(backend):
    assert_parity(layer("lstm", 4, 16), data(200, 2, 4), backends=[backend])


@every_route
@pytest.mark.parametrize("used", [0, 1, 2], ids=["output", "h_n", "c_n"])
def test_absent_output_gradients(used, backend, hidden):
    position, stock = itertools.cycle(range(3)), layer("lstm", 6, hidden, 2)
    lay_out = lambda grad: grad if next(position) == used else None  # noqa: E731
    assert_parity(stock, data(3, 3, 6), state_for(stock, 3), lay_out=lay_out, backends=[backend])


@every_route
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_float32_gradients_keep_their_range(scale, backend, hidden):
    stock = layer("lstm", 6, hidden)
    assert_parity(stock, data(6, 3, 6), state_for(stock, 3), lay_out=lambda grad: grad * scale, backends=[backend])


@every_route
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_float32_weights_and_states_keep_their_range(scale, backend, hidden):
    stock = layer("lstm", 6, hidden)
    stock.weight_hh_l0.data *= scale
    state = data(1, 9, hidden, mean=0, spread=1 / scale), data(1, 9, hidden)
    assert_parity(stock, data(1, 9, 6), state, backends=[backend])


@every_route
def test_relu_states_beyond_the_range_of_float16(backend, hidden):
    stock = layer("relu", 6, hidden)
    stock.bias_ih_l0.data *= 1e9
    assert_parity(stock, data(4, 3, 6, spread=1e9), backends=[backend])


@pytest.mark.parametrize("largest", [1e-12, 1.0, 1e12])
def test_tiles_of_a_state_keep_their_precision_at_a_common_scale(largest):
    """Each 16 units of each sample have another size, and the weights make up for it, so that all of them count."""
    stock = layer("lstm", 6, 136)
    sizes = (4.0 ** -(torch.arange(136) // 16)).to(DEVICE) * largest
    stock.weight_hh_l0.data /= sizes
    h0, c0 = state_for(stock, 9)
    h0.data *= sizes * torch.logspace(0, -1, 9, device=DEVICE)[:, None]
    assert_parity(stock, data(1, 9, 6), (h0, c0), backends=["cuda"])


@pytest.mark.parametrize("rounded", [True, False], ids=["cuda", "triton"])
def test_small_values_keep_their_relative_precision(rounded):
    with tf32(rounded):
        assert_parity(layer("lstm", 6, 20, bias=False), data(4, 3, 6, mean=0, spread=1e-6))


@both_backends
@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_saturated_gates(cell, backend):
    assert_parity(layer(cell, 6, 20), data(3, 8, 6, spread=300), order=0, backends=[backend])


@both_backends
@pytest.mark.parametrize("arrangement", ["strided", "unaligned"])
def test_weights_and_states_in_any_arrangement(arrangement, backend):
    stock = layer("lstm", 6, 20)
    ours = twin(stock)
    for name, weight in list(ours.named_parameters()):
        strided, unaligned = torch.stack([weight] * 2, -1)[..., 0], F.pad(weight.flatten(), (1, 0))[1:].view_as(weight)
        setattr(ours, name, nn.Parameter(strided if arrangement == "strided" else unaligned))
    state = tuple(data(1, 20, 3).transpose(1, 2) for _ in range(2))
    assert_parity(stock, data(4, 3, 6), state, ours=ours, backends=[backend])


def test_dropout_is_torchs_between_the_layers(kernels_only):
    ours, x = twin(layer("lstm", 6, 20, 2, dropout=0.4)), data(4, 3, 6)
    lower, upper = dgm_ops.nn.LSTM(6, 20), dgm_ops.nn.LSTM(20, 20)
    for index, alone in enumerate((lower, upper)):
        for name in alone._flat_weights_names:
            setattr(alone, name, getattr(ours, name.replace("l0", f"l{index}")))
    results = []
    for model in (lambda: ours(x)[0], lambda: upper(F.dropout(lower(x)[0], 0.4))[0]):
        torch.manual_seed(1)
        y = model()
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *ours.parameters()])])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(ours(x)[0], results[0][0])


class WeightDrop(nn.Module):
    """As AWD-LSTM does it: the parameter moves out, and each call sets a masked tensor in its place."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.raw = layer, layer._parameters.pop("weight_hh_l0")
        self.register_buffer("mask", F.dropout(torch.ones_like(self.raw)))

    def forward(self, x):
        self.layer.weight_hh_l0 = self.raw * self.mask
        return self.layer(x)


@every_route
def test_weight_drop(backend, hidden):
    assert_parity(WeightDrop(layer("lstm", 6, hidden)), data(4, 3, 6), backends=[backend])


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm(wrap, kernels_only):
    stock, x = layer("lstm", 6, 20), data(4, 3, 6)
    results = []
    for module in (twin(stock), stock):
        wrap(module, "weight_hh_l0").flatten_parameters()
        for _ in range(2):
            with tf32(False):
                grads = torch.autograd.grad(module(x)[0].square().sum(), list(module.parameters()))
            for parameter, grad in zip(module.parameters(), grads, strict=True):
                parameter.data -= 0.01 * grad
        results.append(grads)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_tied_weights_and_one_tensor_for_both_states(kernels_only):
    stock, x, state = layer("lstm", 12, 12), data(4, 3, 12), data(1, 3, 12)

    def scenario(module):
        module.weight_hh_l0 = module.weight_ih_l0
        return torch.autograd.grad(module(x, (state, state))[0].square().sum(), [state, module.weight_ih_l0])

    with tf32(False):
        assert_same_behaviour(stock, twin(stock), scenario)


@pytest.mark.parametrize("options", [{}, {"batch_first": True}, {"bidirectional": True}], ids=str)
def test_strides_are_those_of_stock(options, kernels_only):
    stock, x = layer("lstm", 6, 20, 2, **options), data(4, 3, 6)
    (y, (h, c)), (stock_y, (stock_h, stock_c)) = twin(stock)(x), stock(x)
    assert [t.stride() for t in (y, h, c)] == [t.stride() for t in (stock_y, stock_h, stock_c)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("backend", ["cuda", "triton", "torch"])
def test_autocast_gives_the_cast_model_on_every_route(dtype, backend):
    ours, x = twin(layer("lstm", 6, 20, 2)), data(4, 3, 6)
    state, cast = state_for(ours, 3), copy.deepcopy(ours).to(dtype)
    with dgm_ops.backends(backend):
        with torch.autocast(DEVICE, dtype=dtype):
            result = ours(x, state)
        expected = cast(x.to(dtype), tuple(s.to(dtype) for s in state))
    torch.testing.assert_close(result, expected)
    result[0].sum().backward(), expected[0].sum().backward()
    torch.testing.assert_close(ours.weight_hh_l0.grad.to(dtype), cast.weight_hh_l0.grad)


@pytest.mark.parametrize("name", ["GRU", "RNN"])
def test_only_the_lstm_has_a_projection(name):
    with pytest.raises(ValueError, match="proj_size"):
        getattr(dgm_ops.nn, name)(3, 4, proj_size=2)


@pytest.mark.parametrize(
    ("options", "rounded", "reason"),
    [
        ({"hidden_size": 4096}, True, r"hidden_size=4096 \(the weights fit on this GPU up to \d+\)"),
        ({"hidden_size": 129}, False, "need TF32 for float32, and hidden_size=129 is above"),
        ({"hidden_size": 8, "dtype": torch.float64}, True, "float64"),
    ],
)
@pytest.mark.slow
def test_what_the_kernels_do_not_take_runs_on_pytorch(options, rounded, reason):
    stock = nn.LSTM(6, device=DEVICE, **options)
    ours, x = twin(stock), data(2, 3, 6, dtype=stock.weight_hh_l0.dtype)

    def scenario(module):
        y, (h, c) = module(x)
        return y, h, c, torch.autograd.grad(y.sum() + c.sum(), [x, module.bias_hh_l0])

    with tf32(rounded):
        with ops_run() as names:
            assert_same_behaviour(stock, ours, scenario)
        assert "recurrent_forward" not in names
        with dgm_ops.backends("cuda", "triton"), pytest.raises(RuntimeError, match=reason):
            scenario(ours)
