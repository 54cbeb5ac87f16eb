"""Time this library against baselines and print the results as Markdown tables."""

import argparse
import warnings

import torch

from benchmarks import (
    bench_instructions,
    bench_launches,
    bench_losses,
    bench_overhead,
    bench_scaling,
    bench_update,
)

BENCHMARKS = {
    "headline": bench_update.run_headline,
    "metrics": bench_update.run_metrics,
    "wide_batches": bench_update.run_wide_batches,
    "losses": bench_losses.run_losses,
    "custom_scores": bench_losses.run_custom_scores,
    "order_statistics": bench_update.run_order_statistics,
    "bandwidth": bench_scaling.run_bandwidth,
    "thread_scaling": bench_scaling.run_thread_scaling,
    "wrappers": bench_overhead.run_wrappers,
    "wrapper_scaling": bench_scaling.run_wrapper_scaling,
    "size_scaling": bench_scaling.run_size_scaling,
    "epoch_overhead": bench_overhead.run_epoch_overhead,
    "startup": bench_overhead.run_startup,
    "instructions": bench_instructions.run_instructions,
    "launches": bench_launches.run_launches,
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--backend", choices=["auto", "torch", "compile"], default="auto")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=2027, help="seed of the random batch shapes")
    parser.add_argument(
        "--class-pattern", default="", help="regular expression for the classes in `metrics`"
    )
    parser.add_argument("--verbose", action="store_true", help="also print every measurement")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in args.only:
        BENCHMARKS[name](args)


if __name__ == "__main__":
    main()
