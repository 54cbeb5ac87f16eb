"""On real ranks, a value equals that of a single process, or a warning names the remedy."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import torchmetrics_pad as tp
from tests.utils import padding_cases as cases
from tests.utils.helpers import assert_close, mark_slow
from tests.utils.lightning_modules import StepModule
from tests.utils.padding_cases import count_warnings, create_ddp_trainer, create_unpadded_loader
from tests.utils.processes import run_on_ranks


def create_mae():
    return tp.MeanAbsoluteError(dim=None)


def validate_mae(loader, transform, model_type=StepModule):
    """Return the MAE of the callback and of `drop_padding`, and the number of warnings."""

    def run_step(model, batch):
        preds, target = transform(batch.get("main", batch))
        model.metric.update(*tp.drop_padding(model, model.batch_idx, preds, target))
        return {"preds": preds, "target": target}

    model = model_type(run_step, create_mae())
    with count_warnings() as warning_count:
        (logged,) = create_ddp_trainer(tp.MetricsCallback(create_mae())).validate(
            model, loader, verbose=False
        )
    return [logged["val/mae"], model.metric.compute()], int(warning_count)


def apply_to_both(transform):
    return lambda batch: [transform(batch[name], batch["target"]) for name in ("preds", "target")]


def compute_expected(dataset, transform):
    preds, target = transform(default_collate(dataset))
    return [(preds.double() - target).abs().mean()] * 2


def assert_exact(name, loader, transform, dataset=cases.DATASET, **options):
    actual, warning_count = validate_mae(loader, transform, **options)
    assert warning_count == 0, name
    assert_close({name: actual}, {name: compute_expected(dataset, transform)})


def check_common_steps(is_exhaustive=False):
    """Unless exhaustive, the plain loader gets all transformations, and each other loader one."""
    for (loader_index, loader), (step_index, step) in product(
        enumerate(cases.LOADERS), enumerate(cases.TRANSFORMS)
    ):
        if is_exhaustive or loader == "plain" or loader_index == step_index:
            transform = apply_to_both(cases.TRANSFORMS[step])
            assert_exact(f"{loader}; {step}", cases.LOADERS[loader](), transform)
    for collate_fn in (None, cases.collate_sorted):
        loader = cases.create_multiply_padded_loader(collate_fn=collate_fn)
        transform = apply_to_both(cases.TRANSFORMS["rescaled"])
        assert_exact("multiply padded", loader, transform, loader.dataset)


def check_all_common_steps():
    check_common_steps(is_exhaustive=True)


def sort_by_length(batch):
    order = batch["length"].argsort(descending=True)
    return batch["preds"][order], batch["target"][order]


def check_misleading_steps():
    """Each of these steps makes a size, a line or a tie point at a real row."""

    def add_baseline(batch):
        shifted = {name: batch[name] + batch["baseline"] for name in ("preds", "target")}
        return sort_by_length(batch | shifted)

    torch.manual_seed(0)
    is_unlabeled = torch.arange(5) > torch.arange(7)[:, None] % 4
    for target, transform in [
        (torch.zeros(7, 1), sort_by_length),
        (torch.randn(7, 2), add_baseline),
        (torch.randn(11, 1), lambda batch: [value * 10 + 3 for value in sort_by_length(batch)]),
        (torch.randn(7, 4, 1), apply_to_both(lambda value, _: value.cumsum(1).transpose(0, 1))),
        (
            torch.randn(7, 5).masked_fill(is_unlabeled, -100),
            apply_to_both(lambda value, target: value[target != -100]),
        ),
    ]:
        dataset = [
            {
                "preds": row + index**2,
                "target": row,
                "length": -index,
                "baseline": torch.randn_like(row),
            }
            for index, row in enumerate(target)
        ]
        actual, warning_count = validate_mae(DataLoader(dataset, 4), transform)
        if not warning_count:
            assert_close(actual, compute_expected(dataset, transform))
        assert_exact("unpadded", create_unpadded_loader(dataset, 4), transform, dataset)


def check_unproved_padding():
    """Every row is kept, the report counts the padding, and one warning covers all epochs."""
    transform = apply_to_both(lambda value, _: value.square())
    callback, model = tp.MetricsCallback(create_mae(), stages=["val"]), StepModule()
    model.step = lambda _, batch: dict(zip(("preds", "target"), transform(batch), strict=True))
    with count_warnings() as warning_count:
        trainer = create_ddp_trainer(callback, max_epochs=2)
        trainer.fit(model, cases.LOADERS["plain"](), cases.LOADERS["plain"]())
    assert warning_count == 1
    expected = compute_expected([*cases.DATASET, cases.DATASET[0]], transform)[0]
    assert_close(callback.metric().compute(), expected)
    assert callback.metric().snapshot().padding_count == 1
    for create_loader in cases.OPAQUE_LOADERS.values():
        assert validate_mae(create_loader(), apply_to_both(cases.TRANSFORMS["unchanged"]))[1] == 1


def check_whole_batch_of_padding():
    """Any step is exact at batch size 1 and with fewer samples than ranks."""
    transform = apply_to_both(lambda value, _: value.square())
    for dataset, batch_size in ((cases.DATASET[:5], 1), (cases.DATASET[:1], 4)):
        assert_exact("plain", DataLoader(dataset, batch_size), transform, dataset)
        actual, _ = validate_mae(create_unpadded_loader(dataset, batch_size), transform)
        assert_close(actual, compute_expected(dataset, transform))
    callback = tp.MetricsCallback({"cosine": torchmetrics.CosineSimilarity("mean")})
    loader = DataLoader([{"preds": torch.ones(3), "target": torch.ones(3)}])
    (logged,) = create_ddp_trainer(callback).validate(StepModule(), loader, verbose=False)
    assert_close(logged["val/cosine"], 1, 1e-6)


class ReversingHookModule(StepModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {name: value.flip(0) for name, value in batch.items()}


def sort_in_place(batch):
    order = batch["target"][:, 1, 1].argsort()
    for name in batch:
        batch[name] = batch[name][order]
    return batch["preds"], batch["target"]


def check_hooks_and_reloading():
    assert_exact("in place", cases.LOADERS["plain"](), sort_in_place)
    transform = apply_to_both(cases.TRANSFORMS["unchanged"])
    assert_exact("hook", cases.LOADERS["plain"](), transform, model_type=ReversingHookModule)

    def collect_inputs(*callbacks):
        torch.manual_seed(0)
        loader, inputs = cases.LOADERS["augmented, sorting"](), []
        model = StepModule(lambda _, batch: inputs.append(batch["x"]) or batch)
        for _ in range(2):
            create_ddp_trainer(*callbacks).validate(model, loader, verbose=False)
        return torch.cat(inputs)

    assert torch.equal(collect_inputs(), collect_inputs(tp.MetricsCallback(create_mae())))

    model = StepModule(
        lambda model, batch: tp.drop_padding(model, model.batch_idx, *transform(batch))
    )
    trainer = create_ddp_trainer(use_distributed_sampler=False)
    batches = trainer.predict(model, cases.create_sharded_loader(DistributedSampler))
    dist.all_reduce(row_count := torch.tensor(sum(len(preds) for preds, _ in batches)))
    assert row_count == cases.SAMPLE_COUNT


class CompiledModule(StepModule):
    def validation_step(self, batch, batch_idx):
        preds, target = tp.drop_padding(self, batch_idx, *self.step(batch))
        self.metric.update(preds + self.weight * 0, target)
        return {"loss": (preds * self.weight).sum()}

    training_step = validation_step


def check_fullgraph():
    for name in ("unchanged", "rescaled, transposed"):
        transform = apply_to_both(cases.TRANSFORMS[name])
        for stage in ("validate", "fit"):
            model = CompiledModule(transform, create_mae())
            for step in ("validation_step", "training_step"):
                compiled = torch.compile(getattr(model, step), fullgraph=True, backend="aot_eager")
                setattr(model, step, compiled)
            with count_warnings() as warning_count:
                trainer = create_ddp_trainer(
                    max_epochs=1, limit_val_batches=int(stage != "fit") * 1.0
                )
                getattr(trainer, stage)(model, cases.LOADERS["plain"]())
            assert warning_count == 0
            assert_close(model.metric.compute(), compute_expected(cases.DATASET, transform)[0])


def run_checks(checks, *_):
    dist.init_process_group("gloo")
    for check in checks:
        check()


QUICK_CHECKS = (
    check_common_steps,
    check_misleading_steps,
    check_unproved_padding,
    check_whole_batch_of_padding,
    check_hooks_and_reloading,
)


@pytest.mark.parametrize("rank_count", [2, mark_slow(3)])
def test_padding_is_excluded_or_reported(rank_count, tmp_path):
    run_on_ranks(partial(run_checks, QUICK_CHECKS), rank_count, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("rank_count", [2, 3])
def test_every_common_step_is_exact_with_every_loader(rank_count, tmp_path):
    run_on_ranks(partial(run_checks, [check_all_common_steps]), rank_count, tmp_path)


@pytest.mark.slow
def test_drop_padding_compiles_without_graph_breaks(tmp_path):
    run_on_ranks(partial(run_checks, [check_fullgraph]), 2, tmp_path)
