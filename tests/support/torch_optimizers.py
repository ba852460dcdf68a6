import torch


class LooksAhead(torch.optim.SGD):
    """Runs its closure again at other weights, and updates by the first gradient."""

    def step(self, closure):
        (weight,) = self.param_groups[0]["params"]
        closure()
        gradient = weight.grad.clone()
        weight.data *= 2
        closure()
        weight.data /= 2
        weight.grad = gradient
        super().step()
