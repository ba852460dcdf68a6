"""One worker of the group contract."""

import signal

import tensorflow as tf

from group_worker import Worker
from stepsignal.adapters.tensorflow import DistributedGroup

strategy = tf.distribute.MultiWorkerMirroredStrategy()
signal.signal(signal.SIGTERM, signal.SIG_DFL)  # or it is TensorFlow's
Worker(lambda: DistributedGroup(strategy)).run()
