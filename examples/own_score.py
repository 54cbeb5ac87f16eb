"""Define a custom score, train with it as a loss, and report it per group with intervals."""

import torch

import torchmetrics_pad as tp
from torchmetrics_pad import formula as f


@f.score("Huber")
def huber(x, *, delta: float = 1.0):
    absolute_error = abs(x.error)
    quadratic, linear = absolute_error**2 / 2, delta * (absolute_error - delta / 2)
    return f.mean(f.where(absolute_error <= delta, quadratic, linear))


def main():
    torch.manual_seed(0)
    inputs, site = torch.randn(3000, 8), torch.arange(3000) % 2
    noise = torch.distributions.StudentT(3).sample((3000, 2)) * (1 + site[:, None])
    target = inputs @ torch.randn(8, 2) + noise

    model, loss = torch.nn.Linear(8, 2), tp.Loss(huber(delta=0.5))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(200):
        optimizer.zero_grad()
        loss(model(inputs[:2000]), target[:2000]).backward()
        optimizer.step()

    suite = tp.Suite({"narrow": huber(delta=0.5), "wide": huber(delta=2), "r2": "r2"})
    metric = tp.Grouped(tp.Bootstrap(suite), ["quiet site", "noisy site"])
    metric.update(model(inputs[2000:]), target[2000:], group=site[2000:])
    print(f"On generated data:\n\n{metric.report()}")


if __name__ == "__main__":
    main()
