"""An Estimator under train_and_evaluate, with early stopping, a best model and Ascend's hooks.

Needs TensorFlow 1.15 to 2.15. Kill it, or pass --crash-at STEP, and start it again: it goes on
from its model_dir, with its patience and its best score.
"""

import argparse
import os

import tensorflow.compat.v1 as tf

import shared
import stepsignal as ss
from stepsignal.adapters.ascend import NPUOutputTensorHook, TellMeStepOrLossHook
from stepsignal.adapters.tensorflow import TrackerHook

FOLDER = "runs/train-and-evaluate"
EPOCH_STEPS, MAX_STEPS = 45, 4500


def model_fn(features, labels, mode):
    hidden = tf.nn.relu(dense("hidden", features, 32))
    scores = dense("scores", hidden, 10)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, scores)
    lr = tf.get_variable("lr", initializer=0.2, trainable=False)  # a variable, so that it can decay
    train_op = tf.train.MomentumOptimizer(lr, 0.9).minimize(loss, tf.train.get_global_step())
    metrics = {"accuracy": tf.metrics.accuracy(labels, tf.argmax(scores, axis=1))}
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, eval_metric_ops=metrics)


def dense(name, inputs, units):
    initializer = tf.glorot_uniform_initializer(seed=0)
    kernel = tf.get_variable(name, [inputs.shape[-1], units], initializer=initializer)
    return inputs @ kernel + tf.get_variable(f"{name}_bias", initializer=tf.zeros([units]))


def input_fn(data, passes):
    return lambda: tf.data.Dataset.from_tensor_slices(data).batch(shared.BATCH_SIZE).repeat(passes)


def keep_losses(rows):
    with open(f"{FOLDER}/npu-losses.txt", "a") as file:
        file.writelines(f"{row['step']} {row['loss']}\n" for row in rows)


def crash(tracker):
    raise RuntimeError(f"crashing at step {tracker.step}, as asked")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--crash-at", type=int, metavar="STEP")
crash_at = parser.parse_args().crash_at

callbacks = [
    *ss.defaults(FOLDER, snapshot=None, best="eval/accuracy", mode="max"),  # model_dir resumes
    ss.Decay("lr", 0.5, ss.Stalled("eval/accuracy", 2, mode="max")),
    ss.StopWhen(ss.Stalled("eval/accuracy", 4, mode="max")),
    ss.RestoreWeights(f"{FOLDER}/best", ss.AtEnd()),
    *([ss.when(ss.At(crash_at))(crash)] if crash_at else []),
]
hook = TrackerHook(ss.Tracker(callbacks, total_steps=MAX_STEPS), steps_per_epoch=EPOCH_STEPS)
ascend_hooks = [
    TellMeStepOrLossHook("global_step:0", MAX_STEPS, "loss:0", final_loss=0.01),
    NPUOutputTensorHook({"step": "global_step:0", "loss": "loss:0"}, None, keep_losses, 100),
]

train, validation = shared.load_data()
config = tf.estimator.RunConfig(save_checkpoints_steps=EPOCH_STEPS, save_summary_steps=5)
estimator = tf.estimator.Estimator(model_fn, f"{FOLDER}/model", config)
tf.estimator.train_and_evaluate(
    estimator,
    tf.estimator.TrainSpec(input_fn(train, None), MAX_STEPS, [*ascend_hooks, hook]),
    tf.estimator.EvalSpec(input_fn(validation, 1), None, hooks=[hook], throttle_secs=0),
)

# The last checkpoint now has the best weights, for whatever the Estimator does next.
accuracy = estimator.evaluate(input_fn(validation, 1), name="final")["accuracy"]
best = ss.read_run(f"{FOLDER}/run.jsonl", "report")
best_step = best.steps[best["eval/accuracy"].argmax()]
print(f"validation accuracy {accuracy:.4f} from step {best_step}")
print(*(f"{name}={os.environ[name]}" for name in ("STEP_NOW", "LOSS_NOW")))
