"""The worker that each rank runs to test Hugging Face's `Trainer` and Accelerate."""

import torch
from accelerate import Accelerator
from transformers import Trainer, TrainingArguments

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, compute_reference, update_metric
from tests.utils.lightning_modules import create_loader, create_rows

ROWS = {name: value.float() for name, value in create_rows(23, extra_inputs=["std"]).items()}
PREDS_AND_TARGET = {name: ROWS[name] for name in ("preds", "target")}


class IdentityModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, preds, std, labels, speaker=None):
        return {"loss": self.weight * 0, "logits": preds, "std": std}


def run_evaluation(metric, output_directory, **options):
    dataset = create_loader(
        ROWS | {"labels": ROWS["target"], "speaker": torch.arange(23) % 2}
    ).dataset
    arguments = TrainingArguments(
        output_directory,
        per_device_eval_batch_size=4,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    logged = Trainer(
        IdentityModel(), arguments, compute_metrics=tp.compute_metrics(metric)
    ).evaluate(dataset)
    assert all(type(value) in (float, int) for value in logged.values())
    return {key.removeprefix("eval_"): value for key, value in logged.items()}


def run_worker(world_size, output_directory):
    for trainer_options in ({}, {"batch_eval_metrics": True}, {"eval_do_concat_batches": False}):
        for cls, options in (
            (tp.UncertaintyMetrics, {}),
            (tp.NILMMetrics, {"thresholds": [3] * 3, "sample_period": 30}),
        ):
            logged = run_evaluation(
                cls(names=list("abc"), **options), output_directory, **trainer_options
            )
            expected = compute_reference(cls, ROWS)
            assert_close({key: logged[key] for key in expected}, expected)
    local_metric = tp.Grouped(tp.R2Score(sync_on_compute=False), 2)
    for concatenates in (True, False):
        options = {"label_names": ["labels", "speaker"], "eval_do_concat_batches": concatenates}
        logged = run_evaluation(tp.Grouped(tp.R2Score(), 2), output_directory, **options)
        assert_close(logged["r2"], local_metric(**PREDS_AND_TARGET, group=torch.arange(23) % 2))

    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == world_size
    metric = tp.NILMMetrics([3] * 3, names=list("abc"), sample_period=30, sync_on_compute=False)
    update_metric(
        metric,
        *map(accelerator.gather_for_metrics, accelerator.prepare(create_loader(PREDS_AND_TARGET))),
    )
    assert_close(metric.compute(), compute_reference(tp.NILMMetrics, ROWS))
