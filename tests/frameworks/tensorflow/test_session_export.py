import pytest
import tensorflow as tf

from page_recipes import ScoredRun, run_recipe
from stepsignal.adapters.tensorflow import SessionControls

v1 = tf.compat.v1
X = [1.0, 2.0]


def build():
    x = v1.placeholder(tf.float32, [None])
    y = v1.get_variable("weight", initializer=1.0) * x
    loss = tf.reduce_sum(y**2)
    return x, y, loss, v1.train.AdamOptimizer(0.1).minimize(loss)


@pytest.mark.varies
@pytest.mark.parametrize("is_new", [False, True], ids=["trained model", "new model"])
def test_the_recipe_exports_the_best_model(is_new, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def export(session, x, y):
        run_recipe(
            "tensorflow",
            "Plain sessions",
            tf=v1,
            SessionControls=SessionControls,
            folder=run.folder,
            session=session,
            x=x,
            y=y,
        )

    with v1.Session() as session:
        x, y, loss, update = build()
        session.run(v1.global_variables_initializer())
        run = ScoredRun(lambda: session.run(y, {x: X}))
        run.train(SessionControls(session), lambda: session.run([loss, update], {x: X})[0])
        if not is_new:
            export(session, x, y)
    if is_new:
        with tf.Graph().as_default(), v1.Session() as session:
            x, y, _, _ = build()
            session.run(v1.global_variables_initializer())
            export(session, x, y)

    with tf.Graph().as_default(), v1.Session() as session:
        served = v1.saved_model.load(session, ["serve"], "exported").signature_def
        inputs, outputs = served["serving_default"].inputs, served["serving_default"].outputs
        run.check_is_best(session.run(outputs["y"].name, {inputs["x"].name: X}))
