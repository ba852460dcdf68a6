"""A small MindSpore network on handwritten digits, with Model.fit."""

import mindspore as ms
from mindspore import nn

import shared
import stepsignal as ss
from stepsignal.adapters.mindspore import TrackerCallback

FOLDER = "runs/digits-mindspore"

ms.set_context(mode=ms.GRAPH_MODE)  # on a CPU, several times quicker than the default
ms.set_seed(0)
train, validation = (
    ms.dataset.NumpySlicesDataset(data, ["image", "label"]).batch(shared.BATCH_SIZE)
    for data in shared.load_data()
)
network = nn.SequentialCell(nn.Dense(64, 64), nn.ReLU(), nn.Dense(64, 10))
optimizer = nn.Adam(network.trainable_params(), 0.01)
model = ms.Model(network, nn.CrossEntropyLoss(), optimizer, metrics={"accuracy"})

tracker = ss.Tracker(ss.defaults(FOLDER))
model.fit(shared.EPOCHS, train, validation, callbacks=[TrackerCallback(tracker)])

shared.summarize(FOLDER)
