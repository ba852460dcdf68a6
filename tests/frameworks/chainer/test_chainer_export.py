import chainer
import numpy as np
from chainer import links, training

import stepsignal as ss
from page_recipes import SCORES, ScoredRun, run_recipe
from stepsignal.adapters.chainer import TrackerExtension

X = np.arange(8, dtype=np.float32).reshape(4, 2)


def new_model():
    return links.Classifier(links.Linear(2, 2, initialW=0))


def test_the_recipe_exports_the_best_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = new_model()
    data = chainer.iterators.SerialIterator(chainer.datasets.TupleDataset(X, np.ones(4, "i")), 4)
    updater = training.StandardUpdater(data, chainer.optimizers.Adam(0.1).setup(model))
    trainer = training.Trainer(updater, (len(SCORES), "iteration"))
    run = ScoredRun(lambda: model.predictor(X).array)
    trainer.extend(TrackerExtension(ss.Tracker(run.callbacks)))
    trainer.run()

    for target in (model, new_model()):
        run_recipe(
            "mindspore-chainer-jax", "Chainer", chainer=chainer, folder=run.folder, model=target
        )
        shipped = new_model()
        chainer.serializers.load_npz("model.npz", shipped)
        run.check_is_best(shipped.predictor(X).array)
