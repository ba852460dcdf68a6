import copy
import os
import signal

import pytest
import tensorflow as tf

import stepsignal as ss
from helpers import run_python
from stepsignal.adapters.tensorflow import SessionControls, TrackerHook
from stepsignal.testing.stopping_contract import ending_by_sigterm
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


@pytest.mark.parametrize("is_monitored", [True, False])
def test_a_shuffled_stream_goes_on_exactly_from_its_saveable_iterator(is_monitored, tmp_path):
    def start(folder, signal_at):
        @ss.when(ss.Every(1))
        def preempt(tracker):
            if tracker.step == signal_at:
                os.kill(os.getpid(), signal.SIGTERM)

        with tf.Graph().as_default():
            data = tf.data.Dataset.range(99).shuffle(20, seed=0)
            iterator = v1.data.make_one_shot_iterator(data)
            saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
            v1.add_to_collection(v1.GraphKeys.SAVEABLE_OBJECTS, saveable)
            loss = tf.cast(iterator.get_next(), tf.float32, name="loss")
            update = tf.group(loss, v1.train.get_or_create_global_step().assign_add(1))
            callbacks = [*ss.defaults(folder), preempt]
            if is_monitored:
                hook = TrackerHook(ss.Tracker(callbacks, total_steps=12))
                with session(hook, checkpoint_dir=str(folder / "own")) as monitored:
                    while not monitored.should_stop():
                        monitored.run(update)
            else:
                with v1.Session() as plain:
                    plain.run(v1.global_variables_initializer())
                    with ss.Tracker(callbacks, controls=SessionControls(plain)) as tracker:
                        for _ in tracker.steps(range(12)):
                            tracker.record(loss=plain.run([loss, update])[0])
        return ss.read_run(folder / "run.jsonl")["loss"].tolist()

    for step in (2, 5):
        with ending_by_sigterm():
            start(tmp_path / "cut", step)
    assert start(tmp_path / "cut", None) == start(tmp_path / "whole", None)
