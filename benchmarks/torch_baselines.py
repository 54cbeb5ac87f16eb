"""Baselines that accumulate running sums in eager torch, without validation or float64."""

import torch


def compute_regression_sums(preds, target):
    """Return the sums that the regression suite needs, in the dtype of the inputs."""
    error = preds - target
    terms = [error.abs(), error * error, (error / target).abs(), preds, target]
    terms += [preds * preds, target * target, preds * target]
    return [term.sum(0) for term in terms]


class RunningSums:
    def __init__(self):
        self.reset()

    def reset(self):
        self.sums, self.row_count = None, 0

    @torch.inference_mode()
    def update(self, preds, target):
        batch_sums = self.compute_batch_sums(preds, target)
        if self.sums is None:
            self.sums = batch_sums
        else:
            for total, batch_sum in zip(self.sums, batch_sums, strict=True):
                total += batch_sum
        self.row_count += len(target)


class SquaredError(RunningSums):
    def compute_batch_sums(self, preds, target):
        return [(preds - target).square().sum(0)]

    def compute(self):
        return self.sums[0] / self.row_count


class R2Score(RunningSums):
    def __init__(self, is_pooled):
        super().__init__()
        self.is_pooled = is_pooled

    def compute_batch_sums(self, preds, target):
        return [(preds - target).square().sum(0), target.sum(0), target.square().sum(0)]

    def compute(self):
        residual, target_sum, square_sum = self.sums
        total = square_sum - target_sum.square() / self.row_count
        return 1 - (residual.sum() / total.sum() if self.is_pooled else (residual / total).mean())


class OnOffScore(RunningSums):
    """Computes precision, recall, accuracy or F1 from only the counts that the score needs."""

    def __init__(self, key, threshold):
        super().__init__()
        self.key, self.threshold = key, threshold

    def compute_batch_sums(self, preds, target):
        predicted_on, true_on = preds >= self.threshold, target >= self.threshold
        if self.key == "accuracy":
            return [(predicted_on == true_on).sum()]
        positives = {
            "precision": [predicted_on],
            "recall": [true_on],
            "f1": [predicted_on, true_on],
        }
        return [mask.sum() for mask in (predicted_on & true_on, *positives[self.key])]

    def compute(self):
        correct, *positives = self.sums
        return correct * len(positives) / sum(positives) if positives else correct / self.row_count
