"""What cuDNN's recurrent layers do not offer: resets, cells, higher derivatives and very long sequences."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

import dgm_ops
from dgm_ops._check.cases import Packed
from dgm_ops._check.parity import twin
from tests.rnn.support import ROUTES, both_backends, every_cell, layer, state_for
from tests.support import DEVICE, assert_parity, data, emulated

with_pytorchs_route = pytest.mark.parametrize(
    ("backend", "hidden"), [*ROUTES.values(), ("torch", 20)], ids=[*ROUTES, "torch"]
)


class WithExtras(nn.Module):
    """Ours takes the two arguments. A stock layer gets the same effect from one call for each step."""

    def __init__(self, layer, resets=None, cells=False):
        super().__init__()
        self.layer, self.resets, self.cells = layer, resets, cells

    def forward(self, x, state):
        lstm, axis = self.layer.mode == "LSTM", int(self.layer.batch_first and x.dim() == 3)
        if type(self.layer).__module__ == "dgm_ops.nn":
            return self.layer(x, state, resets=self.resets, **({"return_cells": True} if self.cells else {}))
        outputs, cells = [], []
        for time, step in enumerate(x.split(1, axis)):
            if self.resets is not None:
                keep = ~self.resets.select(axis, time)[..., None]
                state = tuple(part * keep for part in state) if lstm else state * keep
            output, state = self.layer(step, state)
            outputs.append(output)
            cells.append(state[1][-1] if lstm else None)
        return torch.cat(outputs, axis), state, *([torch.stack(cells, axis)] if self.cells else [])


def random_resets(*shape):
    resets = torch.rand(shape, device=DEVICE) < 0.3
    resets.view(-1)[0] = resets.view(-1)[-1] = True
    return resets


@with_pytorchs_route
@every_cell
def test_resets(cell, backend, hidden):
    stock = layer(cell, 6, hidden, 2)
    assert_parity(WithExtras(stock, random_resets(5, 3)), data(5, 3, 6), state_for(stock, 3), backends=[backend])


@with_pytorchs_route
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cells_with_resets_and_batch_first(dtype, backend, hidden):
    stock = layer("lstm", 6, hidden, 2, batch_first=True, dtype=dtype)
    both = WithExtras(stock, random_resets(3, 5), cells=True)
    assert_parity(both, data(3, 5, 6, dtype=dtype), state_for(stock, 3), backends=[backend])


@pytest.mark.parametrize(("shape", "batch", "order"), [((5,), None, 1), ((1, 4), 4, 0)], ids=["unbatched", "sampling"])
def test_extras_with_other_input(shape, batch, order):
    stock = layer("lstm", 6, 20, 2)
    assert_parity(WithExtras(stock, random_resets(*shape), True), data(*shape, 6), state_for(stock, batch), order=order)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@with_pytorchs_route
def test_extras_with_a_projection(backend, hidden):
    stock = layer("lstm", 6, hidden, 2, proj_size=5, batch_first=True)
    assert_parity(WithExtras(stock, random_resets(3, 4), True), data(3, 4, 6), state_for(stock, 3), backends=[backend])


@with_pytorchs_route
def test_a_reset_ends_a_nan(backend, hidden):
    ours, x = twin(layer("lstm", 6, hidden)), data(4, 1, 6)
    x.data[1] = torch.nan
    with dgm_ops.backends(backend):
        y, _ = ours(x, resets=torch.tensor([[False], [False], [True], [False]], device=DEVICE))
        torch.testing.assert_close(y[2:], ours(x[2:])[0])


@with_pytorchs_route
def test_cells_of_a_packed_bidirectional_layer_end_in_c_n(backend, hidden):
    lengths, ours = [2, 4, 3], twin(layer("lstm", 6, hidden, bidirectional=True))
    with dgm_ops.backends(backend):
        _, (_, c_n), cells = ours(pack_sequence([data(n, 6) for n in lengths], False), return_cells=True)
    padded, _ = pad_packed_sequence(cells)
    ends = torch.stack([padded[torch.tensor(lengths) - 1, range(3), :hidden], padded[0, :, hidden:]])
    assert torch.equal(ends, c_n)
    of_ends, of_c_n = (torch.autograd.grad(t.square().sum(), ours.bias_hh_l0, retain_graph=True) for t in (ends, c_n))
    torch.testing.assert_close(of_ends, of_c_n)


@both_backends
def test_the_extras_add_no_launch(backend):
    ours, x, seen = twin(nn.LSTM(6, 20)), data(4, 3, 6, device="cpu"), []
    for extras in ({}, {"resets": torch.rand(4, 3) < 0.3, "return_cells": True}):
        with emulated() as launches, dgm_ops.backends(backend):
            ours(x, **extras)[0].sum().backward()
        seen.append([launch.kernel for launch in launches])
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    ("options", "x", "resets", "error", "words"),
    [
        ({"bidirectional": True}, torch.ones(4, 3, 6), torch.ones(4, 3).bool(), ValueError, "bidirectional"),
        ({}, pack_sequence([torch.ones(4, 6)]), torch.ones(4, 1).bool(), ValueError, "packed"),
        ({}, torch.ones(4, 3, 6), torch.ones(4, 3), TypeError, "bool"),
        ({}, torch.ones(4, 3, 6), [[True] * 3] * 4, TypeError, "bool"),
        ({}, torch.ones(4, 3, 6), torch.ones(3, 4).bool(), ValueError, r"\(4, 3\).*got \(3, 4\)"),
        ({}, torch.ones(4, 3, 6), torch.ones(4, 3, device="meta").bool(), ValueError, "meta"),
    ],
)
def test_bad_resets(options, x, resets, error, words):
    with emulated() as launches, pytest.raises(error, match=words):
        dgm_ops.nn.GRU(6, 20, **options)(x, resets=resets)
    assert launches == []


@both_backends
@every_cell
def test_second_derivatives(cell, backend):
    stock = layer(cell, 6, 20, 2, bidirectional=True)
    assert_parity(Packed(stock, [2, 4, 3]), data(9, 6), state_for(stock, 3), order=2, backends=[backend])


def test_third_derivatives_with_the_extras():
    stock = layer("lstm", 6, 20, 2)
    assert_parity(WithExtras(stock, random_resets(4, 3), True), data(4, 3, 6), state_for(stock, 3), order=3)


def test_100_000_steps(kernels_only):
    """The state forgets, so each end of the sequence can be held against stock on that end alone."""

    class Ends(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            if type(self.layer).__module__ == "dgm_ops.nn":
                y = self.layer(x)[0]
                return y[:50], y[-50:]
            return self.layer(x[:50])[0], self.layer(x[-300:])[0][-50:]

    assert_parity(Ends(layer("tanh", 4, 16)), data(100_000, 1, 4), backends=["cuda"])
