"""One worker of the group contract."""

import os
import signal
import sys

import tensorflow as tf

from group_worker import Worker
from stepsignal.adapters.tensorflow import DistributedGroup

strategy = tf.distribute.MultiWorkerMirroredStrategy()
worker = Worker(lambda: DistributedGroup(strategy))
if sys.argv[1] == "plain":  # TensorFlow's own handler lets the script go on
    worker.noisy("beside", signalled=[1], path="beside/{step}")
    assert worker.rank or sorted(os.listdir("beside")) == ["20", "8", "run.jsonl", "run.meta.json"]
signal.signal(signal.SIGTERM, signal.SIG_DFL)
worker.run()
