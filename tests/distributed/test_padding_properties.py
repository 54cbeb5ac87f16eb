"""Random steps over low-entropy NILM data: no value is wrong without a warning."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, default_collate

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, mark_slow
from tests.utils.lightning_modules import StepModule
from tests.utils.padding_cases import count_warnings, create_ddp_trainer, create_unpadded_loader
from tests.utils.processes import run_on_ranks
from torchmetrics_pad.lightning.padding import collation, matching

# Each takes a tensor of shape (sample, time, appliance) and its batch, and treats the samples
# independently, so that the result over all samples does not depend on the batches.
VALUE_TRANSFORMS = {
    "copy": lambda value, _: value.clone(),
    "rescale": lambda value, _: value * 0.37 + 5,
    "negate": lambda value, _: 2000 - value,
    "rescale appliances": lambda value, _: value * torch.arange(1, value.shape[2] + 1) / 7,
    "clamp": lambda value, _: value.clamp(50, 1500),
    "log": lambda value, _: value.abs().log1p(),
    "cumsum": lambda value, _: value.cumsum(1),
    "max": lambda value, _: value.amax(1, keepdim=True),
    "roll": lambda value, _: value.roll(1, 1),
    "flip": lambda value, _: value.flip(1),
    "crop": lambda value, _: value[:, value.shape[1] // 2 :],
    "last time step": lambda value, _: value[:, -1:],
    "first appliance": lambda value, _: value[..., :1],
    "add baseline": lambda value, batch: value + batch["baseline"][:, None, None],
}
ORDERS = {
    "in order": lambda value, _: value,
    "sorted": lambda value, batch: value[batch["length"].argsort()],
    "reversed": lambda value, _: value.flip(0),
}
LAYOUTS = {
    "batch first": lambda value: value,
    "squeezed": lambda value: value.squeeze((1, 2)),
    "time first": lambda value: value.transpose(0, 1),
    "flattened": lambda value: value.flatten(0, 1),
    "time first, flattened": lambda value: value.transpose(0, 1).flatten(),
}


def create_dataset(rng, sample_count):
    """Mostly zeros, with activations at one to three power levels."""
    step_count, appliance_count = rng.choice([1, 2, 4, 12]), rng.choice([1, 1, 2])
    levels, on_probability = [2000, 100, 700][: rng.randint(1, 3)], rng.choice([0.1, 0.4, 0.9])

    def create_window():
        window = torch.zeros(step_count, appliance_count)
        for appliance in range(appliance_count):
            if rng.random() < on_probability:
                start = rng.randrange(step_count)
                window[start : start + rng.randint(1, 3), appliance] = rng.choice(levels)
        return window

    error_scale = rng.choice([0, 1, 1])  # 0 is a model that always predicts zero.
    return [
        {
            "preds": error_scale * (create_window() + rng.uniform(0, 500)),
            "target": create_window(),
            "length": rng.random(),
            "baseline": torch.tensor(rng.choice([0.0, 0.0, 100.0])),
        }
        for _ in range(sample_count)
    ]


def draw_step(rng):
    """Return the names of the value transformations, the order and the layout."""
    transforms = rng.sample(list(VALUE_TRANSFORMS), rng.choice([0, 1, 1, 2]))
    return transforms, rng.choice(["in order", *ORDERS]), rng.choice(list(LAYOUTS))


def apply_step(step, value, batch):
    transforms, order, layout = step
    for name in transforms:
        value = VALUE_TRANSFORMS[name](value, batch)
    return LAYOUTS[layout](ORDERS[order](value, batch))


def run_step(step, _, batch):
    return {name: apply_step(step, batch[name], batch) for name in ("preds", "target")}


def collate_sorted(samples):
    return default_collate(sorted(samples, key=lambda sample: -sample["length"]))


def check_random_steps(case_count, rank_count, _):
    dist.init_process_group("gloo")
    exact_count = 0
    for seed in range(case_count):
        rng = random.Random(seed * rank_count)
        sample_count = rank_count * rng.randint(1, 8) + rng.randint(1, rank_count - 1)
        dataset, step = create_dataset(rng, sample_count), draw_step(rng)
        options = {
            "collate_fn": rng.choice([None, collate_sorted]),
            "batch_size": rng.randint(2, 6),
        }
        loaders = [DataLoader(dataset, **options), create_unpadded_loader(dataset, **options)]
        outputs = run_step(step, None, default_collate(dataset))
        errors = outputs["preds"].double() - outputs["target"].double()
        expected = {"val/mae": errors.abs().mean(), "val/mse": errors.square().mean()}
        for loader in loaders:
            callback = tp.MetricsCallback(tp.Suite(["mae", "mse"], dim=None))
            with count_warnings() as warning_count:
                model = StepModule(partial(run_step, step))
                (logged,) = create_ddp_trainer(callback).validate(model, loader, verbose=False)
            assert loader is loaders[0] or not warning_count, (seed, step)
            if not warning_count:
                actual = {f"{seed} {step} {key}": logged[key] for key in expected}
                assert_close(actual, dict(zip(actual, expected.values(), strict=True)), 1e-6)
                exact_count += loader is loaders[0]
    assert exact_count >= case_count // 4  # Warning every time must not pass.


@pytest.mark.parametrize(
    ("rank_count", "case_count"), [(2, 12), (3, 8), mark_slow(2, 60), mark_slow(3, 60)]
)
def test_no_value_differs_without_a_warning(rank_count, case_count, tmp_path):
    run_on_ranks(partial(check_random_steps, case_count), rank_count, tmp_path)


def classify_location(seed):
    """Locate the last sample of a random batch in the target of a random step."""
    rng = random.Random(seed)
    sample_count = rng.randint(2, 8)
    batch, step = default_collate(create_dataset(rng, sample_count)), draw_step(rng)
    sources = collation.mark_stacked_rows(batch, sample_count, [sample_count - 1])
    target = apply_step(step, batch["target"], batch)
    location = matching.locate_view(sources, target) or matching.locate_copy(sources, target)
    if location is None:
        return "unproved"
    transformed = apply_step((step[0], "in order", "batch first"), batch["target"], batch)
    sample_ids = torch.arange(sample_count).view(-1, 1, 1).expand_as(transformed)
    sample_ids = apply_step(([], *step[1:]), sample_ids, batch)
    retained_ids = sample_ids.index_select(
        location.axis, torch.tensor(location.retained_indices).long()
    )
    expected = sample_ids[sample_ids != sample_count - 1]
    return "correct" if torch.equal(retained_ids.flatten(), expected) else "wrong"


@pytest.mark.parametrize("case_count", [200, mark_slow(3000)])
def test_a_located_row_is_the_padding_sample(case_count):
    outcomes = list(map(classify_location, range(case_count)))
    assert [seed for seed, outcome in enumerate(outcomes) if outcome == "wrong"] == []
    assert outcomes.count("correct") >= case_count // 5


def test_a_non_contiguous_output_is_matched():
    values = torch.arange(24.0).view(4, 3, 2)
    sources = collation.mark_stacked_rows([values], 4, [3])
    assert matching.locate_copy(sources, values[:, 1:].clone().transpose(0, 1)) == (1, (0, 1, 2))
