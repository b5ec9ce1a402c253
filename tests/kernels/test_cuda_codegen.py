"""The real CUDA build: compiled by nvcc, linked, loaded, and read as machine code."""

import collections
import re

import pytest
import torch

from benchmarks import roofline
from benchmarks.cases.workloads import LARGE, SAMPLING, SEQUENCES
from benchmarks.measure import time_loops
from benchmarks.measure.machine_code import disassemble
from benchmarks.measure.norm_plans import count_norm
from dgm_ops.kernels.cuda.library import Library
from dgm_ops.kernels.norm import on_cuda as norm_on_cuda
from dgm_ops.kernels.rnn import on_cuda
from dgm_ops.kernels.runtime.device import PROCESSORS, typical_gpu
from tests.code_budgets import budget
from tests.support import DTYPES, every_dtype

pytestmark = [pytest.mark.offline, pytest.mark.slow]


def cell_and_size(case):
    cell, hidden = re.search(r"(\w+) \d+>(\d+)", case.name).groups()
    return cell, int(hidden)


WORKLOADS = sorted({cell_and_size(case) for case in [*SEQUENCES, SAMPLING]})


def loaded(capability, *layer, exchange=None):
    gpu = typical_gpu(capability)
    return Library(on_cuda.recipe(gpu, on_cuda.RnnParams(*layer), exchange), gpu)


@every_dtype
@pytest.mark.parametrize(("cell", "hidden"), [*WORKLOADS, ("lstm", 120), ("lstm", 1150), ("lstm", 1536)])
def test_workloads_on_sm90(cell, hidden, dtype):
    kernels = disassemble(loaded(90, cell, hidden, dtype).path.read_bytes())
    assert len(kernels) == (3 if hidden <= 512 else 5)  # Only a ring needs the kernels for one launch a step.
    for name, code in kernels.items():
        budget("nvcc", code.stack == 0, f"{name} spills")
        if "time_loop" in name:
            counts = collections.Counter(code.step_loop)
            budget("nvcc", counts["BAR"] == 1, f"{name} has more than one barrier")
            budget("nvcc", not counts.keys() & {"CALL", "I2F", "LD", "ST", "ATOMG"}, "a division or a generic access")
            # What a step spends besides its product does not grow with the layer.
            most = (190 if hidden <= 128 else 400) + (5 if hidden <= 128 else 10) * counts["HMMA"]
            budget("nvcc", counts.total() <= most, f"a step of {name} has {counts.total()} instructions")


def test_a_step_of_the_large_character_model():
    (case,) = (case for case in SEQUENCES if case.name == "char-rnn large: lstm 65>512x3")
    header, row = time_loops.rows([case], [torch.float32])
    found = dict(zip(header, row, strict=True))
    assert (found["Exchange"], found["Blocks in a team"], found["Tiles a step"]) == ("cluster", "16", "2")
    for name in ("Forward", "Backward"):
        budget("nvcc", int(found[name]) <= 800, f"a step of {name} has {found[name]} instructions")
    budget("nvcc", found["Spills"] == "0", "a kernel spills")


@pytest.mark.exhaustive
@every_dtype
@pytest.mark.parametrize(("cell", "hidden"), [layer for layer in WORKLOADS if 128 < layer[1] <= 512])
def test_the_ring_that_a_cluster_falls_back_to(cell, hidden, dtype):
    kernels = disassemble(loaded(90, cell, hidden, dtype, exchange="ring").path.read_bytes())
    budget("nvcc", [code.stack for code in kernels.values()] == [0] * 5, "a kernel spills")


@pytest.mark.wheel
def test_the_library_needs_nothing_of_pytorch_or_a_toolkit_and_reports_errors():
    library = loaded(90, "gru", 136, torch.bfloat16, exchange="ring_barrier")
    needed = library.path.read_bytes()
    assert b"libtorch" not in needed
    assert b"libcudart.so" not in needed
    words = torch.zeros(2, dtype=torch.int64)
    assert library.bind("workspace_words", (5, 8, 40, 1, 1, 1), ("words",)).call(0, [words.data_ptr()]) is None
    assert 0 < words[0] < words[1]
    assert library.bind("count_teams", (1,), ("teams",)).call(0, [words.data_ptr()]), "no GPU has this library's number"
    with pytest.raises(TypeError, match="takes a record of 32 bytes, and was given 40"):
        library.bind("count_teams", (1, 2), ("teams",))


@pytest.mark.parametrize("capability", [80, 89, 100, 120])
@pytest.mark.parametrize("hidden", [128, 512])
def test_the_most_registers_on_other_gpus(hidden, capability):
    kernels = disassemble(loaded(capability, "lstm", hidden, torch.float32).path.read_bytes())
    budget("nvcc", {code.stack for code in kernels.values()} == {0}, "a kernel spills")
    barriers = [code.step_loop.count("BAR") for name, code in kernels.items() if "time_loop" in name]
    budget("nvcc", barriers == [1, 1], f"the steps have {barriers} barriers")


def test_a_launch_for_each_step_reads_a_long_message_in_chunks():
    kernels = disassemble(loaded(120, "tanh", 1500, torch.float32).path.read_bytes())
    stacks = [code.stack for name, code in kernels.items() if "one_iteration" in name]
    budget("nvcc", stacks == [0, 0], "a kernel spills")


def largest(capability, cell, dtype):
    return cell, on_cuda.largest_hidden(typical_gpu(capability), on_cuda.RnnParams(cell, 0, dtype)), dtype


@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize(("cell", "dtype"), [("lstm", torch.float32), ("gru", torch.float16)], ids=str)
def test_the_largest_layer_fits_in_shared_memory(cell, dtype, capability):
    """The build asserts that it does."""
    assert len(disassemble(loaded(capability, *largest(capability, cell, dtype)).path.read_bytes())) == 5


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        (90, torch.float32),
        (90, torch.bfloat16),
        (100, torch.float16),
        *(pytest.param(capability, torch.float32, marks=pytest.mark.exhaustive) for capability in (80, 89, 120)),
    ],
    ids=str,
)
def test_norms(capability, dtype):
    gpu = typical_gpu(capability)
    kernels = disassemble(Library(norm_on_cuda.recipe(gpu, dtype), gpu).path.read_bytes())
    budget("nvcc", [code.stack for code in kernels.values()] == [0] * 9, "a kernel spills")
    vectorised = [code.sass for name, code in kernels.items() if "norm_tiles" in name and "ILi1ELi1E" not in name]
    assert len(vectorised) == 4
    budget(
        "nvcc", all(one.registers <= 64 for name, one in kernels.items() if "ILi1ELi4E" in name), "over 64 registers"
    )
    for sass in vectorised:
        budget("nvcc", all(wide in sass for wide in ("LDGSTS.E.BYPASS.128", "LDS.128", "STG.E.128")), "narrow accesses")
        assert not re.search(r"\b(RED|ATOMG?)\.\S*F(16|32)", sass), "float atomics do not repeat bit for bit"
        assert "CCTL.E.PF2" in sass, "nothing is prefetched"


@pytest.mark.parametrize("case", [case for case in LARGE if "token" not in case.name], ids=lambda case: case.name)
@pytest.mark.parametrize(("dtype", "channels_last"), [(torch.float32, False), (torch.bfloat16, True)], ids=str)
def test_large_norms_keep_memory_busy_while_they_reduce(case, dtype, channels_last):
    budget("nvcc", min(count_norm(case, dtype, channels_last).in_flight) >= 20 * 1024, "too little is in flight")


def test_the_tables_of_norms_and_time_loops(capsys):
    roofline.main(["--table", "norms", "-k", "large: group norm"])
    roofline.main(["--table", "loops", "-k", "large: lstm"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "| large: group norm 256@64x64 | 512 | 5 |" in printed
    assert "| char-rnn large: lstm 65>512x3 | float32 | cluster |" in printed


@pytest.mark.parametrize(
    ("variant", "capability", "dtype"),
    [
        ("second", 90, torch.bfloat16),
        ("reflected", 80, torch.float32),
        ("upsampled", 120, torch.float16),
        ("general", 90, torch.bfloat16),
    ],
    ids=str,
)
def test_the_norms_variants(variant, capability, dtype):
    gpu = typical_gpu(capability)
    kernels = disassemble(Library(norm_on_cuda.recipe(gpu, dtype, variant), gpu).path.read_bytes())
    assert sum("norm_tiles" in name for name in kernels) >= 3
    budget("nvcc", not any(code.stack for code in kernels.values()), "a kernel spills")


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", PROCESSORS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_everything_everywhere(cell, dtype, capability):
    limit = largest(capability, cell, dtype)[1]
    for hidden in {limit, *(size for _, size in WORKLOADS if size < limit)}:
        kernels = disassemble(loaded(capability, cell, hidden, dtype).path.read_bytes())
        budget(
            "nvcc", hidden == limit or not any(one.stack for one in kernels.values()), f"hidden size {hidden} spills"
        )
