import mindspore as ms
import numpy as np

import stepsignal as ss
from ms_model import model_for
from stepsignal.adapters.mindspore import TrackerCallback
from stepsignal.testing import Job


def test_a_curriculum_feeds_each_step_its_own_batch(tmp_path):
    def columns(batch):
        return np.array(batch, np.float32), np.zeros(2, np.float32)

    batches = ss.Curriculum(
        range(20), lambda x, step: x == step, batch_size=2, steps=range(20), collate=columns
    )
    history = ss.History()
    callback = TrackerCallback(ss.Tracker([history]))
    model_for(Job(tmp_path, lr=0.0)).train(
        1, ms.dataset.GeneratorDataset(batches, ["x", "y"]), [callback]
    )
    assert history.window()["loss"].tolist() == [step**2 for step in range(20)]


def test_worker_processes_see_the_step_move():
    progress = ss.LiveProgress()
    data = ms.dataset.NumpySlicesDataset(np.arange(1000), ["x"], shuffle=False).map(
        lambda x: np.int64(progress.step), "x", num_parallel_workers=2, python_multiprocessing=True
    )
    with ss.Tracker([progress]) as tracker:
        for (seen,) in data.create_tuple_iterator(num_epochs=1, output_numpy=True):
            assert seen <= tracker.step
            tracker.record()
    assert seen > 500
