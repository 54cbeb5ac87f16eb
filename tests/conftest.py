"""Command-line options, markers and fixtures for all tests."""

import gc
import os
from contextlib import contextmanager

import matplotlib
import numpy as np
import pytest
import torch

from tests.utils.processes import DATA_DIRECTORY

matplotlib.use("Agg")

FALLBACK_WARNING = "torchmetrics_pad uses torch's operations"


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device for the contract tests")
    parser.addoption("--slow", action="store_true", help="also run the slow tests")
    parser.addoption("--integration", action="store_true", help="also run the integration tests")
    parser.addoption("--llvm-cpu", help="compile the CPU kernels for this CPU instead of the host")


def pytest_configure(config):
    # A kernel that falls back to torch's operations fails the test, in subprocesses too.
    config.addinivalue_line("filterwarnings", f"error:{FALLBACK_WARNING}")
    os.environ["PYTHONWARNINGS"] = f"error:{FALLBACK_WARNING}"
    if config.getoption("--device") == "cpu":  # `backend="compile"` then runs Triton kernels.
        os.environ["TRITON_INTERPRET"] = "1"
    if cpu_name := config.getoption("--llvm-cpu"):
        from llvmlite import binding

        binding.get_host_cpu_name = lambda: cpu_name
        binding.get_host_cpu_features = binding.targets.FeatureMap


def pytest_generate_tests(metafunc):
    """Parametrize `backend` with the fast backends. `any_backend` adds Triton's interpreter."""
    is_cpu = metafunc.config.getoption("--device") == "cpu"
    fast_backends = ["auto", "torch"] if is_cpu else ["compile", "torch"]
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", fast_backends)
    if "any_backend" in metafunc.fixturenames:
        metafunc.parametrize(
            "any_backend", [*fast_backends, "compile"] if is_cpu else fast_backends
        )


@pytest.hookimpl(tryfirst=True)  # The markers must be added before `-m` selects tests.
def pytest_collection_modifyitems(config, items):
    is_cpu = config.getoption("--device") == "cpu"
    for item in items:
        may_be_slow = is_cpu and "slow_interpreted" in item.keywords
        if may_be_slow and "compile" in item.callspec.params.values():
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="`make test-slow` runs it"))
        if item.get_closest_marker("integration") and not config.getoption("--integration"):
            item.add_marker(pytest.mark.skip(reason="`make test-integration` runs it"))


def pytest_collection_finish():
    gc.freeze()  # Otherwise, every full garbage collection traverses all imported modules.


@pytest.fixture(autouse=True)
def _reset_threads_and_seed():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def forbid_device_sync(device):
    """Return a context manager in which a synchronization with a CUDA device raises an error."""

    @contextmanager
    def forbid_sync():
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            if device.type == "cuda":
                torch.cuda.set_sync_debug_mode("default")

    return forbid_sync


@pytest.fixture(scope="session")
def data_directory():
    if not DATA_DIRECTORY.is_dir():
        pytest.skip("the EmoBank and UK-DALE files are not in ../shared/data")
    return DATA_DIRECTORY
