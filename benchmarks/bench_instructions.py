"""Counts the machine instructions in the main loop of GPU update kernels. It needs no GPU."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch

import torchmetrics_pad as tp
from benchmarks.tables import print_table
from torchmetrics_pad.backends.triton import launcher
from torchmetrics_pad.backends.triton.renderer import LANE_COUNT, Tiling
from torchmetrics_pad.backends.triton.update_kernel import build_update_kernel

_BYTES_PER_ELEMENT = 8


def run_instructions(args):
    metrics = [tp.RegressionMetrics(count) for count in (1, 3, 5, 256)]
    metrics += [tp.MeanAbsoluteError(count) for count in (1, 3, 5, 256)]
    metrics += [tp.NILMMetrics([10] * 3, sample_period=6), tp.PADMetrics()]
    rows = [
        [type(metric).__name__, metric.num_outputs, *count_instructions(metric)]
        for metric in metrics
    ]
    headers = ["Metric", "Outputs", "Instructions per element", "Load bytes", "Registers", "Stack"]
    print_table("The update kernel for aligned float32 inputs, compiled for sm_90", headers, rows)


def count_instructions(metric):
    """Return the instructions per element, the widest load, the registers and the stack size."""
    from triton.backends.compiler import GPUTarget

    compiled, output_count = metric.compiled, metric.num_outputs
    inputs = dict.fromkeys(("preds", "target"), torch.zeros(8, output_count))
    program = compiled.programs.get_update_program(compiled.validate_batch(inputs).signature)
    source = build_update_kernel(program, output_count, is_deterministic=False).source
    kernel = launcher.compile_kernel(source.text, source.argument_types, GPUTarget("cuda", 90, 32))
    loops = list(find_loading_loops(dump_binary(kernel.kernel, "--dump-sass")))
    tiling = Tiling.for_elements(output_count, outputs_last=True)
    utilization = tiling.row_count * tiling.column_count / LANE_COUNT
    # The per-output group has a main loop and a loop for the last rows. Others have one loop.
    (main_size, main_loads), _, *row_loops = loops
    assert len(row_loops) == len(compiled.layout.accumulator_groups) - 1
    total = _BYTES_PER_ELEMENT * (
        main_size / sum(main_loads) / utilization
        + sum(size / sum(load_sizes) for size, load_sizes in row_loops)
    )
    usage = dump_binary(kernel.kernel, "--dump-resource-usage")
    return round(total), max(main_loads), *re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()


def dump_binary(binary, option):
    import triton

    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        environment = os.environ | {"PATH": str(tool.parent)}  # It runs `nvdisasm` from there.
        return subprocess.check_output([tool, option, file.name], env=environment, text=True)


def find_loading_loops(assembly):
    """Yield the instruction count and the loads' sizes in bytes, for each loop with loads."""
    lines = {
        int(address, 16): text for address, text in re.findall(r"/\*(\w{4,})\*/\s+(.*?);", assembly)
    }
    for end, text in lines.items():
        branch = re.search(r"\bBRA\b.*0x(\w+)", text)
        if branch and (start := int(branch[1], 16)) < end:
            body = [text for address, text in lines.items() if start <= address <= end]
            bit_counts = re.findall(r"\bLDG\.E(?:\.(\d+))?\s", " ".join(body))
            if load_sizes := [int(bit_count or 32) // 8 for bit_count in bit_counts]:
                yield len(body), load_sizes
