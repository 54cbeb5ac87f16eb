"""A child that is forked while another thread holds one of the library's locks."""

import multiprocessing
import sys
import threading
import time

import pytest
import torch
from llvmlite.binding import ffi

import torchmetrics_pad as tp
from torchmetrics_pad import formula as f
from torchmetrics_pad.backends import fork
from torchmetrics_pad.backends.llvm import compiler
from torchmetrics_pad.ir import expr

LOCKS = {
    "compiler": lambda metric: fork.COMPILER_LOCK,
    "llvmlite": lambda metric: ffi.lib._lock,
    "expression": lambda metric: expr._LOCK,
    "metric": lambda metric: metric.state_store.lock,
}


def compile_and_score(metric):
    cubic_error = f.score("Cubic")(lambda x: f.mean(x.error**3 + x.error**5 * x.target))
    batch = torch.full((3,), 2.0), torch.zeros(3)
    sys.exit(0 if (cubic_error(*batch), metric(*batch)) == (8, 2) else 1)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("lock_name", LOCKS)
def test_a_forked_child_compiles_and_updates(lock_name):
    metric, is_held = tp.MeanAbsoluteError(), threading.Event()

    def hold_lock():
        with LOCKS[lock_name](metric):
            is_held.set()
            time.sleep(0.3)

    (thread := threading.Thread(target=hold_lock)).start()
    is_held.wait()
    child = multiprocessing.get_context("fork").Process(target=compile_and_score, args=(metric,))
    child.start()
    child.join(30)
    exit_code = child.exitcode
    child.kill()
    thread.join()
    assert exit_code == 0


def test_the_object_cache_separates_target_triples(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = "define i64 @run(ptr %args) { ret i64 7 }"
    compiler.compile_module.__wrapped__(source)
    architecture, _, system = compiler._TRIPLE.split("-", 2)
    monkeypatch.setattr(compiler, "_TRIPLE", f"{architecture}-other-{system}")
    assert compiler.compile_module.__wrapped__(source).call(b"") == 7
    assert len(list(tmp_path.rglob("*.o"))) == 2
