"""`Loss` as the `compute_loss_func` of a real Hugging Face `Trainer`."""

import copy

import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close
from tests.utils.processes import run_on_ranks


class LinearModel(torch.nn.Linear):
    def forward(self, features, labels=None):
        return {"logits": super().forward(features)}


def assert_step_matches(model, columns, loss, compute_expected, output_directory, batch_size):
    """Check one SGD step on all rows of `columns` against that of `compute_expected(model)`."""
    from transformers import Trainer, TrainingArguments  # The import is slow.

    reference = copy.deepcopy(model)
    expected = compute_expected(reference)
    expected.backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    arguments = TrainingArguments(
        output_directory,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=-(-len(rows) // batch_size),
        max_steps=1,
        logging_steps=1,  # Only a logged loss is averaged over the ranks.
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=rows, compute_loss_func=loss)
    assert_close(trainer.train().training_loss, expected, 1e-5)
    assert_close(model.state_dict(), reference.state_dict(), 1e-5)
    return trainer.evaluate(rows)["eval_loss"]


def check_padded_step(world_size, directory, batch_size=4):
    torch.manual_seed(0)
    row_count = 10 if world_size == 1 else 16  # Several ranks would repeat rows to fill a batch.
    features, labels = torch.randn(row_count, 5, 2), torch.randn(row_count, 5, 3)
    labels[torch.arange(5) > torch.arange(row_count)[:, None] % 5] = -100

    def compute_expected(model):
        errors = (model(features)["logits"] - labels)[labels != -100]
        return errors.abs().mean() + 0.5 * errors.square().mean()

    columns, loss = {"features": features, "labels": labels}, tp.Loss({"mae": 1, "mse": 0.5})
    assert_step_matches(LinearModel(2, 3), columns, loss, compute_expected, directory, batch_size)


@pytest.mark.parametrize("batch_size", [10, 4])
def test_accumulated_padded_batches_give_the_step_of_one_batch(batch_size, tmp_path):
    check_padded_step(1, tmp_path, batch_size)


def test_accumulation_on_two_ranks_gives_the_step_of_one_batch(tmp_path):
    run_on_ranks(check_padded_step, 2, tmp_path)


def test_bert_with_one_output_trains_and_evaluates_on_ccc(tmp_path):
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "hidden_size": 4, "intermediate_size": 4, "num_labels": 1}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = BertConfig(**sizes, **dropout, num_hidden_layers=1, num_attention_heads=1)
    model = BertForSequenceClassification(config)
    input_ids, labels = torch.randint(1, 9, (8, 3)), torch.randn(8)

    def compute_expected(model):
        preds = model(input_ids).logits[:, 0]
        covariance = (preds * labels).mean() - preds.mean() * labels.mean()
        mse = (preds - labels).square().mean()
        return 1 - 2 * covariance / (mse + 2 * covariance) + 0.5 * mse

    columns, loss = {"input_ids": input_ids, "labels": labels}, tp.Loss({"ccc": 1, "mse": 0.5})
    evaluation_loss = assert_step_matches(model, columns, loss, compute_expected, tmp_path, 8)
    assert_close(evaluation_loss, compute_expected(model), 1e-5)
