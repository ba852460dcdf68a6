"""A hand-written loop on two replicas: of two workers, or without TF_CONFIG of one process."""

import os
import warnings

import numpy as np
import pytest
import tensorflow as tf

import stepsignal as ss
from stepsignal.adapters.tensorflow import DistributedGroup, TensorFlowControls
from stores import join_toy_store
from tf_cluster import two_replicas

strategy = two_replicas()
group = DistributedGroup(strategy)
assert group.size == 1 + ("TF_CONFIG" in os.environ)
SUMMED = {
    "trainable": False,
    "synchronization": tf.VariableSynchronization.ON_READ,
    "aggregation": tf.VariableAggregation.SUM,
}


def replica():
    return tf.distribute.get_replica_context().replica_id_in_sync_group


def train(folder, total, *callbacks, has_metric=True, group=group):
    """Momentum 0.5 on a gradient of 1. Replica r counts r + 1, and rank r reads from 100 r on."""
    with strategy.scope():
        weight, seen = tf.Variable(0.0), tf.Variable(0.0, **SUMMED)
        optimizer = tf.keras.optimizers.SGD(1.0, momentum=0.5)
    data = iter(tf.data.Dataset.range(100 * DistributedGroup(strategy).rank, 1000))

    def step():
        optimizer.apply_gradients([(tf.constant(0.5), weight)])
        seen.assign_add(tf.cast(replica() + 1, "float32"))

    run = tf.function(lambda: strategy.run(step))
    objects = {"weight": weight, "optimizer": optimizer, "data": data}
    controls = TensorFlowControls(**objects, seen=seen if has_metric else None)
    assert controls.is_sharded() == (has_metric and "TF_CONFIG" in os.environ)
    saving = ss.Resume(folder), ss.Snapshot(folder, ss.Every(2), keep=1)
    options = {"controls": controls, "group": group, "total_steps": total}
    with ss.Tracker([*saving, ss.Decay("lr", 0.5, ss.At(1)), *callbacks], **options) as tracker:
        first = tracker.step
        for _ in tracker.steps():
            run()
            tracker.record(item=next(data))
    return first, float(weight.numpy()), float(seen.numpy()), int(next(data))


def resumes_exactly():
    moves = [1, 1, 1, 1]  # each is half of the last, plus the rate: 1 at first, and then 0.5
    for path, has_metric in (("with", True), ("without", False), (f"{join_toy_store()}/s", True)):
        train(path, 2, has_metric=has_metric)
        outcome = train(path, 4, has_metric=has_metric)
        assert outcome == (2, -sum(moves), 12 if has_metric else 6, 100 * group.rank + 4), outcome


def replicas_combine_as_ranks_do():
    def step():
        index = tf.cast(replica(), "float32")
        return {"loss": index, "tokens": 10 + 80 * replica(), "plain": index, "bad": index > 0}

    with strategy.scope():
        mirrored = tf.Variable(3.0)
    values = strategy.run(tf.function(step))
    rules = {"loss": ss.Weighted("tokens"), "tokens": "sum", "bad": "max"}
    with ss.Tracker(group=group, reduce=rules) as tracker:
        tracker.record(values, weight=mirrored)
        tracker.flush()
        expected = {"loss": 0.9, "tokens": 100, "plain": 0.5, "bad": True, "weight": 3}
        assert tracker.latest == pytest.approx(expected)
        tracker.add(values)
        tracker.record(values)
        tracker.flush()
        assert tracker.latest == pytest.approx({**expected, "tokens": 200})
        if group.size == 1:
            summed = strategy.extended.reduce_to("SUM", values["tokens"], values["tokens"])
            tracker.report(summed=summed)
            assert tracker.latest["summed"] == 100
            with pytest.raises(TypeError, match="'rows'.*strategy.gather"):
                tracker.record(rows=strategy.run(lambda: tf.fill([2], replica())))


def a_stop_on_the_loss_ends_both():
    mean = tf.function(lambda value: strategy.reduce("MEAN", strategy.run(lambda: value * 1), None))
    with ss.Tracker([ss.StopWhen(ss.Below("loss", 0.2))], group=group, flush_every=4) as tracker:
        for _ in tracker.steps():
            loss = np.float32(1 / (tracker.step + 1))
            mean(tf.constant(loss))
            tracker.record(loss=loss * 2 * group.rank)
    assert tracker.step == 12  # seen at the exchange of step 8, and agreed at the next


def workers_without_a_group_are_told():
    with pytest.raises(ValueError, match="DistributedGroup"):
        train("refused", 2, group=None)
    tracker = ss.Tracker([ss.StopWhen(ss.Below("loss", 0))])
    with pytest.raises(ValueError, match="leave the others waiting"), tracker:
        tracker.record(loss=1.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with ss.Tracker([ss.StopWhen(ss.At(1))]) as tracker:
            tracker.record(loss=1.0)


replicas_combine_as_ranks_do()
resumes_exactly()
if group.size > 1:
    a_stop_on_the_loss_ends_both()
    workers_without_a_group_are_told()
