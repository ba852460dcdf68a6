import mindspore
import numpy as np
from mindspore import nn

import stepsignal as ss
from ms_model import dataset
from page_recipes import ScoredRun, run_recipe
from stepsignal.adapters.mindspore import TrackerCallback

X = mindspore.Tensor(np.array([[1.0], [2.0]], np.float32))


def new_network():
    return nn.SequentialCell(nn.Dense(1, 2, weight_init="ones"), nn.Dense(2, 1, weight_init="ones"))


def test_the_recipe_exports_the_best_model(mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = new_network()
    model = mindspore.Model(network, nn.MSELoss(), nn.SGD(network.trainable_params(), 0.01, 0.9))
    run = ScoredRun(lambda: network(X).asnumpy())
    callback = TrackerCallback(ss.Tracker(run.callbacks))
    model.train(1, dataset([1.0, 2.0, 3.0]).batch(1), callbacks=[callback])

    for target in (network, new_network()):
        run_recipe(
            "mindspore-chainer-jax",
            "MindSpore",
            ms=mindspore,
            folder=run.folder,
            network=target,
            example=X,
        )
        run.check_is_best(nn.GraphCell(mindspore.load("model.mindir"))(X).asnumpy())
