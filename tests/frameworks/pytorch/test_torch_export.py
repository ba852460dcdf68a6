import pytest
import torch

from page_recipes import ScoredRun, run_recipe
from stepsignal.adapters.torch import TorchControls

X = torch.arange(8.0).reshape(4, 2)


def new_model():
    layers = torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout()
    return torch.nn.Sequential(*layers)


@pytest.mark.newer_torch  # PyTorch 2.3 cannot load its own export of this model
@pytest.mark.parametrize("is_new", [False, True], ids=["trained model", "new model"])
def test_the_recipe_exports_the_best_model(is_new, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        loss = model.train()(X).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    run = ScoredRun(lambda: model.eval()(X).detach().numpy())
    run.train(TorchControls(model=model, optimizer=optimizer), step)

    target = new_model() if is_new else model.train()
    run_recipe("pytorch", "PyTorch", torch=torch, folder=run.folder, model=target, example=X)
    run.check_is_best(torch.export.load("model.pt2").module()(X).detach().numpy())
