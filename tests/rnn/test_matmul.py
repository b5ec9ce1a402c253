"""The matrix products around the time loop, whose precision follows the recurrent layers' flag."""

import ctypes
import itertools
import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from dgm_ops._check.cases import Packed
from dgm_ops._check.conditions import setting, tf32
from dgm_ops._check.parity import twin
from dgm_ops._dispatch import dispatcher
from dgm_ops._dispatch.cache import forget_plans
from dgm_ops._dispatch.plan import Results
from dgm_ops.kernels import matmul
from dgm_ops.kernels.rnn import products
from tests.rnn.support import both_backends, layer, results, state_for
from tests.support import DEVICE, assert_parity, data, emulated, every_dtype


def matmul_flag(rounded):
    return setting(torch.backends.cuda.matmul, "fp32_precision", "tf32" if rounded else "ieee")


@pytest.mark.parametrize("rnn", [False, True])
@pytest.mark.parametrize("others", [False, True])
def test_products_follow_the_rnn_flag_not_the_matmul_flag(rnn, others):
    with tf32(rnn), matmul_flag(others), emulated() as launches:
        assert_parity(layer("lstm", 70, 20, bidirectional=True), data(5, 9, 70))
    assert DEVICE == "cuda" or ("cublas" in {launch.kernel for launch in launches}) == (rnn != others)


@pytest.fixture
def operands(monkeypatch):
    """Pads products of any size, and gives the matrices of each."""
    seen = []

    def watched(steps, a, b, *others, **options):
        seen.append((a, b, out := matmul.matmul(steps, a, b, *others, **options)))
        return out

    monkeypatch.setattr(products, "matmul", watched)
    monkeypatch.setattr(products, "MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(products, "MIN_SIDE", 0)
    forget_plans()
    yield seen
    forget_plans()


@both_backends
@every_dtype
def test_padding_aligns_every_product(dtype, backend, operands):
    """In 16 bits the hidden size is misaligned too. Padding that were left unwritten would hold NaN."""
    stock = layer("lstm", 65, 20, bidirectional=True, dtype=dtype)
    assert_parity(Packed(stock, [2, 4, 3]), data(9, 65, dtype=dtype), state_for(stock, 3), backends=[backend])
    assert len(operands) >= 2 * 4  # the terms, dx and two weights in each direction
    for matrix in itertools.chain(*operands):
        assert max(matrix.stride()) * dtype.itemsize % 16 == 0
        assert matrix.is_contiguous() or matrix.t().is_contiguous()


def test_padding_is_not_seen_from_outside(operands, kernels_only):
    ours, x = twin(layer("lstm", 65, 20)), data(4, 3, 65)
    _, *grads = results(ours, x)
    assert operands[0][0].shape == (12, 68)
    for grad, like in zip(grads, [x, *ours.parameters()], strict=True):
        assert (grad.shape, grad.stride()) == (like.shape, like.stride())
    ours.weight_ih_l0.data.zero_()
    assert torch.equal(ours(x)[0], ours(2 * x)[0])
    assert not results(ours, x)[1].any()


@pytest.mark.parametrize(
    ("sizes", "dtype", "rounded", "width"),
    [
        ((10000, 2048, 65), torch.float32, True, 68),
        ((2500, 384, 65), torch.float16, False, 72),
        ((700, 2600, 650), torch.bfloat16, True, 656),
        ((10000, 2048, 64), torch.float16, True, 64),
        ((25, 100, 65), torch.float32, True, 65),
        ((16, 6000, 1500), torch.float16, True, 1500),
        ((700, 1950, 650), torch.float32, True, 650),
        ((10000, 2048, 65), torch.float32, False, 65),
    ],
    ids=["large", "small", "words", "aligned", "tiny", "few rows", "misaligned gates", "no tensor cores"],
)
def test_only_a_product_that_can_gain_is_padded(sizes, dtype, rounded, width):
    with tf32(rounded):
        assert products.padded_width(*sizes, dtype) == width


class Product(NamedTuple):
    rounded: bool
    twice: bool

    name, differentiable = "Product", 0

    def forward(self, steps, training, a, b):
        out = matmul.matmul(steps, a, b, self.rounded)
        return Results([matmul.matmul(steps, a, b, self.rounded, out=out, add=True) if self.twice else out])


def arrangements(rows, columns):
    def whole_numbers(*shape):
        return torch.randint(-9, 9, shape, device=DEVICE).float()

    wide, tall = whole_numbers(rows, 2 * columns), whole_numbers(columns, 2 * rows).t()
    return [
        whole_numbers(rows, columns),
        whole_numbers(columns, rows).t(),
        wide[:, ::2],
        wide[:, columns:],
        tall[rows:],
    ]


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize(("m", "k", "n"), [(5, 7, 3), (1, 7, 3), (5, 1, 3), (5, 7, 1)])
def test_every_arrangement_of_the_operands(m, k, n, rounded):
    with matmul_flag(not rounded):
        for a, b in itertools.product(arrangements(m, k), arrangements(k, n)):
            for twice in (False, True):
                assert torch.equal(dispatcher.runner(Product(rounded, twice), (a, b))(a, b)[0], (1 + twice) * a @ b)


@pytest.mark.offline
def test_the_call_agrees_with_the_header_and_the_library_of_cublas():
    include = next(path for entry in sys.path for path in Path(entry).glob("nvidia/*/include/cublas_api.h")).parent
    (types,) = include.parent.parent.glob("*/include/library_types.h")
    header = (include / "cublas_api.h").read_text() + types.read_text()
    names = ["CUDA_R_32F", "CUBLAS_COMPUTE_32F_PEDANTIC", "CUBLAS_COMPUTE_32F_FAST_TF32", "CUBLAS_GEMM_DEFAULT"]
    for name in names:
        assert re.search(rf"\b{name}\s*=\s*{getattr(matmul, name.partition('_')[2])}\b", header), name
    assert re.search(r"CUBLAS_OP_N = 0,\s*CUBLAS_OP_T = 1,", header)

    parameters = re.search(r"CUBLASWINAPI cublasGemmEx\(([^)]*)\)", header)[1].split(",")
    assert [parameter.split()[-1] for parameter in parameters] == (
        "handle transa transb m n k alpha A Atype lda B Btype ldb beta C Ctype ldc computeType algo".split()  # noqa: SIM905
    )
    is_address = ["*" in parameter or "Handle" in parameter for parameter in parameters]
    assert is_address == [kind is not ctypes.c_int for kind in matmul.GEMM_EX._argtypes_]
    not_initialised = 1
    assert matmul.gemm_ex()(*[None if address else 0 for address in is_address]) == not_initialised
