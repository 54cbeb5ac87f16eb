"""Behavior that only a real GPU shows: dtypes, CUDA graphs, streams, blocking and compilation."""

import threading
import time

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection

import torchmetrics_pad as tp
from tests import test_wrapper_cost
from tests.utils.helpers import (
    assert_close,
    build_metric,
    compute_reference,
    create_random_batch,
    to_tensors,
    update_metric,
)

pytestmark = pytest.mark.cuda

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
]
BUSY_CYCLES = 10**9  # About half a second.


@pytest.mark.parametrize("order", [1, -1])
def test_one_metric_reads_every_dtype_in_either_order(order):
    metric, target = tp.MeanAbsoluteError(3), torch.rand(64, 3, device="cuda")
    for dtype in DTYPES[::order]:
        preds = (torch.rand_like(target) * (127 if dtype is torch.int8 else 255)).to(dtype)
        assert_close(metric(preds, target), (preds.double() - target).abs().mean())


def test_loss_gradient_has_each_input_dtype():
    loss, target = tp.Loss("mse"), torch.rand(64, 3, device="cuda")
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.float16, torch.float32):
        preds = torch.rand_like(target, dtype=dtype).requires_grad_()
        loss(preds, target).backward()
        expected = (preds.detach().double() - target) * 2 / target.numel()
        torch.testing.assert_close(preds.grad, expected.to(dtype))


def enter_sync_context(metric):
    with metric.sync_context():
        pass


def join_compute_group(metric):
    collection = MetricCollection({"first": metric.clone(), "second": metric})
    collection.update(*torch.rand(2, 8, 3, device="cuda"))
    collection.compute()


@pytest.mark.parametrize(
    "access_state",
    [
        lambda metric: None,
        lambda metric: metric.metric_state,
        lambda metric: metric.load_state_dict(metric.state_dict()),
        lambda metric: metric.merge_state(metric.clone()),
        enter_sync_context,
        join_compute_group,
    ],
    ids=["nothing", "metric_state", "load", "merge", "sync_context", "compute_group"],
)
@pytest.mark.parametrize("row_count", [120, 20_000])
def test_graph_replay_updates_the_state_after_it_was_accessed(access_state, row_count, rng):
    batch = create_random_batch(rng, row_count)
    inputs = to_tensors(batch, "cuda")
    metric = update_metric(build_metric(tp.RegressionMetrics), inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        metric.update(**inputs)
    access_state(metric)
    metric.reset()
    graph.replay()
    graph.replay()
    assert_close(metric.compute(), compute_reference(tp.RegressionMetrics, batch))
    assert metric.summary()["rows"]["seen"] == 2 * row_count


METRIC_FACTORIES = {
    "suite": lambda: (tp.PADMetrics(), None),
    "median": lambda: (tp.MedianAbsoluteError(3), None),
    "Spearman": lambda: (tp.SpearmanCorrCoef(3), None),
    "Bootstrap": lambda: (tp.Bootstrap(tp.R2Score(3)), None),
    "Bootstrap of groups": lambda: (tp.Bootstrap(tp.R2Score(3)), "group"),
    "Grouped": lambda: (tp.Grouped(tp.R2Score(3), 4), "group"),
    "named Grouped": lambda: (tp.Grouped(tp.R2Score(3), list("abcd")), "names"),
    "Stitched": lambda: (tp.Stitched(tp.R2Score(3), 50_000), "position"),
}


def create_inputs(row_count, extra_input):
    """Return a batch on the GPU. Its targets depend on the position only, as `Stitched` needs."""
    index = torch.arange(row_count, device="cuda")
    target = torch.sin(index[:, None] * torch.tensor([1.0, 2.0, 3.0], device="cuda"))
    extra_inputs = {
        "group": {"group": index % 4},
        "names": {"group": np.resize(list("abcd"), row_count)},
        "position": {"position": index},
    }
    inputs = {"preds": target + torch.randn_like(target), "target": target}
    return inputs | extra_inputs.get(extra_input, {})


@pytest.mark.parametrize("name", METRIC_FACTORIES)
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_graph_replay_is_exact_unless_the_capture_is_rejected(name):
    (metric, extra_input), (reference, _) = METRIC_FACTORIES[name](), METRIC_FACTORIES[name]()
    inputs, graph = create_inputs(64, extra_input), torch.cuda.CUDAGraph()
    update_metric(metric, inputs).reset()
    if name in ("median", "Spearman", "Bootstrap", "named Grouped"):
        with pytest.raises(RuntimeError, match="cannot be captured"), torch.cuda.graph(graph):
            metric.update(**inputs)
        return
    with torch.cuda.graph(graph):
        metric.update(**inputs)
    for _ in range(5):
        inputs["preds"].normal_()
        graph.replay()
        reference.update(**inputs)
    assert_close(metric.compute(), reference.compute())


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize("name", METRIC_FACTORIES)
def test_batch_does_not_wait_for_the_device(name, method):
    metric, extra_input = METRIC_FACTORIES[name]()
    inputs, call = create_inputs(40_000, extra_input), getattr(metric, method)
    call(**inputs)
    call(**inputs)
    torch.cuda.synchronize()
    torch.cuda._sleep(BUSY_CYCLES)
    (is_idle := torch.cuda.Event()).record()
    call(**inputs)
    assert not is_idle.query()


@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.parametrize("name", test_wrapper_cost.CASES)
def test_wrapper_forward_equals_the_cpu_without_a_sync(name, size, rng):
    preds, target, indices = test_wrapper_cost.create_rows(rng, size)
    metric, arguments = test_wrapper_cost.create_case(name, size, indices)
    inputs = {"preds": preds, "target": target} | arguments
    expected = metric.clone()(**inputs)
    inputs |= {key: value.cuda() for key, value in inputs.items() if torch.is_tensor(value)}
    metric(**inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = metric(**inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, expected)


def test_threads_on_different_streams_lose_no_rows():
    metric, batch = tp.RegressionMetrics(3), torch.rand(2, 2000, 3, device="cuda")
    expected = metric(*batch)
    torch.cuda.synchronize()

    def update_on_new_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(BUSY_CYCLES // 5)  # Both streams then start their queues at once.
            for _ in range(300):
                metric.update(*batch)
                time.sleep(0)

    threads = [threading.Thread(target=update_on_new_stream) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert metric.summary()["rows"]["seen"] == 601 * 2000
    assert_close(metric.compute(), expected)


def test_inductor_step_updates_the_metric_and_returns_the_loss():
    loss, metric, reference = tp.Loss("ccc"), tp.R2Score(3).cuda(), tp.R2Score(3)

    @torch.compile(fullgraph=True)
    def run_step(preds, target):
        metric.update(preds, target)
        return loss(preds, target)

    for preds, target in torch.randn(3, 2, 64, 3, device="cuda"):
        torch.testing.assert_close(run_step(preds, target), loss(preds, target))
        reference.update(preds, target)
    assert_close(metric.compute(), reference.compute())


def test_large_update_allocates_under_64_mib():
    preds, metric = torch.rand(2**24, 3, device="cuda"), tp.PADMetrics()
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    metric.update(preds, preds)
    assert torch.cuda.max_memory_allocated() - baseline < 64 * 2**20
