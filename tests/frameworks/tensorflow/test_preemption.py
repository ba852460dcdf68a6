import copy
import signal

import stepsignal as ss
from helpers import run_python
from stepsignal.adapters.tensorflow import TrackerHook
from tf_model import session, v1

SCRIPT = """
import os, signal
import tensorflow.compat.v1 as tf
import stepsignal as ss
from stepsignal.adapters.ascend import NPUOutputTensorHook
from stepsignal.adapters.tensorflow import TrackerHook

with tf.Graph().as_default():
    step = tf.train.get_or_create_global_step()
    loss = tf.square(tf.Variable(1.0), name="loss")
    train_op = tf.train.GradientDescentOptimizer(0.1).minimize(loss, step)
    tracker = ss.Tracker([ss.Snapshot("step-{step}", ss.AtEnd())])
    output = NPUOutputTensorHook([loss], output_fn=lambda rows: print(len(rows), flush=True))
    with tf.train.MonitoredSession(hooks=[output, TrackerHook(tracker)]) as session:
        while not session.should_stop() and tracker.step < 9:
            if tracker.step == 3:
                os.kill(os.getpid(), signal.SIGTERM)
            session.run(train_op)
"""


def test_an_ascend_hook_does_not_take_the_signal_from_the_tracker(tmp_path):
    result = run_python(SCRIPT, tmp_path)
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, "4\n"), result.stderr
    assert (tmp_path / "step-4").is_dir()


def test_an_unused_hook_can_be_copied():
    original = TrackerHook(ss.Tracker())
    hook, train_op = copy.deepcopy(original), v1.train.get_or_create_global_step().assign_add(1)
    with session(hook) as monitored:
        monitored.run(train_op)
    assert (hook.tracker.step, original.tracker.step) == (1, 0)
