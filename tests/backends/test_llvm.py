"""The LLVM backend equals the torch backend for any shape and memory layout, and caches safely."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import special
from torch.utils.data import DataLoader

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, create_random_batch, to_tensors, update_metric
from tests.utils.processes import ROOT, check_python_output
from tests.utils.references import compute_expected
from torchmetrics_pad.backends.llvm import compiler

F = tp.functional
BACKENDS = ("auto", "torch")


def compute_with_both_backends(create_metric, batch):
    return [update_metric(create_metric(backend), batch).compute() for backend in BACKENDS]


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_equal_the_torch_backend(seed):
    rng = np.random.default_rng(seed)
    output_count = int(rng.choice([3, 4, 5, 31, 32, 97, 200, 1100]))
    inner_size = int(rng.choice([1, 1, 2, 7, 33, 96, 130, 1025]))
    outer_size = int(rng.integers(1, max(2, min(300, 100_000 // (output_count * inner_size)))))
    target = torch.randn(outer_size, output_count, inner_size)
    batch = {"preds": target + torch.randn_like(target), "target": target}
    batch["weight"] = torch.rand(outer_size, inner_size)
    names = [str(i) for i in range(output_count)]
    scale = rng.uniform(1, 2, output_count)
    assert_close(
        *compute_with_both_backends(
            lambda backend: tp.PADMetrics(names=names, dim=1, scale=scale, backend=backend), batch
        )
    )


@pytest.mark.parametrize("output_count", [1, 2, 16, 17, 300])
@pytest.mark.parametrize("inner_size", [1, 50])
def test_whole_rows_of_any_width_equal_the_torch_backend(output_count, inner_size):
    target = torch.randn(40, output_count, inner_size)
    batch = {"preds": target + 0.3 * torch.randn_like(target), "target": target}
    assert_close(
        *compute_with_both_backends(
            lambda backend: tp.AngleError(output_count, dim=1, backend=backend), batch
        )
    )


@pytest.mark.parametrize(
    "shape", [(700_001, 3, 1), (5, 3, 150_001), (1, 3, 700_001), (3, 70_001, 1), (50_001, 3, 11)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_multithreaded_chunks_equal_the_torch_backend(shape, dtype):
    target = torch.randn(shape).to(dtype)
    batch = {"preds": target + torch.randn_like(target), "target": target}
    torch.set_num_threads(3)
    assert_close(
        *compute_with_both_backends(
            lambda backend: tp.RegressionMetrics(shape[1], dim=1, backend=backend), batch
        )
    )


@pytest.mark.parametrize("score", ["ccc", "cosine_mean"])
@pytest.mark.parametrize("shape", [(50, 3, 2), (50, 9, 13), (9_001, 3, 11), (900, 3, 1)])
def test_gradients_of_many_short_sequences_equal_the_torch_backend(score, shape):
    preds, target = torch.randn(2, *shape, dtype=torch.float64, requires_grad=True)
    weight = torch.rand(shape[::2])
    torch.set_num_threads(2)
    losses = [
        tp.Loss(score, dim=1, backend=backend)(preds, target, weight=weight) for backend in BACKENDS
    ]
    torch.testing.assert_close(*(torch.autograd.grad(loss, [preds, target]) for loss in losses))


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def embed_in_records(array):
    records = np.zeros(array.shape, [("pad", "u1"), ("value", "f8")])
    records["value"] = array
    return records["value"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "convert",
    [
        make_read_only,
        embed_in_records,
        np.asfortranarray,
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(">f8"),
        lambda array: torch.tensor(array).repeat_interleave(2, 1)[:, ::2],
        lambda array: torch.tensor(array, requires_grad=True) * 1,
        lambda array: torch.nn.Parameter(torch.tensor(array)),
        lambda array: torch.tensor(-array)._neg_view(),
        lambda array: torch.tensor(np.concatenate([array, array]))[len(array) :],
    ],
)
def test_any_memory_layout_gives_the_same_result(convert, rng):
    batch = create_random_batch(rng)
    metric = update_metric(tp.R2Score(3), {name: convert(value) for name, value in batch.items()})
    assert_close(metric.compute(), compute_expected("r2", batch).mean())


def test_expanded_inputs_are_read_within_their_storage():
    preds, target = torch.tensor([1.0, 2, 3]).expand(500_000, 3), torch.zeros(()).expand(500_000, 3)
    assert tp.MeanAbsoluteError(3)(preds, target) == 2
    assert tp.MeanAbsoluteError(3)(preds, torch._efficientzerotensor(500_000, 3)) == 2


def test_update_rejects_a_state_of_another_size(rng):
    metric, batch = tp.R2Score(3), create_random_batch(rng)
    (name,) = metric.metric_state
    with pytest.raises(ValueError, match="shape"):
        setattr(metric, name, torch.zeros(2, dtype=torch.float64))
    metric.state_store.accumulator.resize_(2)
    with pytest.raises(ValueError, match="shape"):
        metric.update(**batch)


def test_elementary_functions_match_scipy():
    def evaluate_per_element(function, *inputs, **options):
        return function(*(torch.tensor(x)[None] for x in inputs), reduction="none", **options)

    z = np.concatenate([np.linspace(0, 12, 500), [1e-9, 40, 1e6]])
    zeros, ones, std = np.zeros_like(z), np.ones_like(z), np.geomspace(1e-30, 1e30, len(z))
    crps = z * special.erf(z / 2**0.5) + np.exp(-z * z / 2) * (2 / math.pi) ** 0.5 - math.pi**-0.5
    assert_close(evaluate_per_element(F.gaussian_crps, z, zeros, ones), crps, 1e-13)
    assert_close(
        evaluate_per_element(F.gaussian_nll, zeros, zeros, std),
        np.log(std * (2 * math.pi) ** 0.5),
        1e-13,
    )
    logits = np.concatenate([np.linspace(-40, 40, len(z) - 2), [-np.inf, np.inf]])
    options = {"tolerance": 1, "per_output": True, "from_logits": True}
    brier = evaluate_per_element(F.brier_score, zeros, zeros, logits, **options)
    assert_close(brier, special.expit(-logits) ** 2, 1e-13)


def _score_in_worker(batch):
    torch.set_num_threads(2)
    return F.mean_absolute_error(np.ones((2**21, 3)), np.zeros((2**21, 3)))


def test_functional_runs_in_a_worker_forked_after_threads_have_run():
    assert _score_in_worker(None) == 1
    loader = DataLoader(
        range(2),
        num_workers=2,
        collate_fn=_score_in_worker,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert list(loader) == [1, 1]


CACHE_SCRIPT = """
import sys, torch, torchmetrics_pad as tp
assert not {"llvmlite", "lightning", "pytorch_lightning", "pandas", "triton"} & set(sys.modules)
classes = [tp.MeanAbsoluteError, tp.MeanSquaredError][:: int(sys.argv[1])]
results = {cls: cls()(torch.full((9,), 3.0), torch.ones(9)).item() for cls in classes}
assert results == {tp.MeanAbsoluteError: 2, tp.MeanSquaredError: 4}
"""


def start_process(order, cache_directory):
    env = os.environ | {"XDG_CACHE_HOME": str(cache_directory), "HOME": str(cache_directory)}
    return subprocess.Popen([sys.executable, "-c", CACHE_SCRIPT, str(order)], cwd=ROOT, env=env)


@pytest.mark.slow
def test_processes_fill_a_cold_cache_concurrently_and_a_later_one_reuses_it(tmp_path):
    cache = tmp_path / "cache"
    processes = [start_process(order, cache) for order in (1, -1, 1)]
    assert [process.wait(180) for process in processes] == [0, 0, 0]
    modification_times = {file: file.stat().st_mtime_ns for file in cache.rglob("*.o")}
    assert len(modification_times) >= 2
    assert start_process(-1, cache).wait(180) == 0
    assert {file: file.stat().st_mtime_ns for file in cache.rglob("*.o")} == modification_times


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: bytes(len(content)),
    ],
)
def test_corrupt_cache_entry_is_recompiled(corrupt, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = "define i64 @run(ptr %args) { ret i64 7 }"
    assert compiler.compile_module.__wrapped__(source).call(b"") == 7
    (file,) = tmp_path.rglob("*.o")
    file.write_bytes(corrupt(original := file.read_bytes()))
    function = compiler.compile_module.__wrapped__(source)
    assert function.call(b"") == 7
    assert file.read_bytes() == original


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["generic", "haswell"])
def test_kernels_are_correct_for_other_cpu_targets(cpu):
    if cpu != "generic" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this machine has no AVX2")
    tests = ["tests/backends/test_differential.py", "tests/ir/test_operations.py"]
    assert "passed" in check_python_output(
        "-m", "pytest", "-q", "--llvm-cpu", cpu, "-k", "auto", *tests
    )


@pytest.mark.slow
def test_kernels_compile_without_a_writable_cache(tmp_path):
    (tmp_path / "not_a_directory").touch()
    assert start_process(1, tmp_path / "not_a_directory").wait(180) == 0


def test_default_device_does_not_affect_the_result(rng):
    batch = create_random_batch(rng)
    inputs = {name: value.half() for name, value in to_tensors(batch).items()}
    expected = F.r2_score(**inputs)
    with torch.device("meta"):
        assert F.r2_score(**inputs) == expected
        assert tp.R2Score(3)(**inputs).float() == expected
