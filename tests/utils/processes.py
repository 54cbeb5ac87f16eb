"""Runs test code in a new interpreter or in several distributed ranks."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import torch

ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = ROOT.parent / "shared" / "data"
SINGLE_CORE_ENV = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
TIMEOUT_SECONDS = 240


def run_python(*arguments):
    """Return the completed process. A timeout kills its process group, including any ranks."""
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | SINGLE_CORE_ENV | {"PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True, **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            _, stderr = process.communicate()
            raise AssertionError(
                f"The process timed out after {TIMEOUT_SECONDS} s:\n{stderr[-4000:]}"
            ) from None
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def check_python_output(*arguments):
    """Run Python, assert that its exit status is 0, and return its standard output."""
    result = run_python(*arguments)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def run_on_ranks(worker, world_size, directory, timeout=TIMEOUT_SECONDS):
    """Run `worker(world_size, directory)` in `world_size` processes with torchrun's environment.

    The processes fork from a server with preloaded imports, which take longer than most workers.
    """
    multiprocessing.set_forkserver_preload(["tests.utils.rank_workers"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    arguments = (worker, world_size, str(directory), free_port)
    # A fork deadlocks in OpenMP if the server has started a thread pool.
    with mock.patch.dict(os.environ, SINGLE_CORE_ENV):
        context = torch.multiprocessing.start_processes(
            _run_rank, arguments, world_size, join=False, start_method="forkserver"
        )
    deadline = time.monotonic() + timeout
    try:
        while not context.join(1):
            assert time.monotonic() < deadline, f"The ranks timed out after {timeout} s."
    finally:
        for process in context.processes:
            process.kill()


def _run_rank(rank, worker, world_size, directory, port):
    os.environ |= SINGLE_CORE_ENV | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    multiprocessing.set_start_method(None, force=True)  # Dataloaders use the default method.
    torch.set_num_threads(1)
    worker(world_size, directory)
