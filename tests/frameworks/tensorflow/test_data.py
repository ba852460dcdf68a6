import pytest
import tensorflow as tf

import stepsignal as ss
from stepsignal.adapters.tensorflow import TrackerHook, curriculum, step_tensor
from tf_model import Model, run, v1

Dataset = tf.data.Dataset


def take(dataset, count, between=lambda: None, one_shot=True):
    make = v1.data.make_one_shot_iterator if one_shot else v1.data.make_initializable_iterator
    iterator = make(dataset)
    element, found = iterator.get_next(), []
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        if not one_shot:
            session.run(iterator.initializer)
        for _ in range(count):
            found.append(session.run(element).tolist())
            between()
    return found


@pytest.mark.parametrize("one_shot", [True, False])
def test_the_step_is_live_in_filter_and_map(one_shot):
    progress = ss.LiveProgress()
    dataset = Dataset.range(9).repeat().filter(lambda x: x <= step_tensor(progress))
    dataset = dataset.map(lambda x: tf.stack([x, step_tensor(progress)]))
    with ss.Tracker([progress]) as tracker:
        found = take(dataset, 60, tracker.record, one_shot)
    assert all(x <= seen <= step for step, (x, seen) in enumerate(found))
    assert max(x for x, _ in found) == 8


def test_reading_the_step_while_tracing_warns():
    progress = ss.LiveProgress()
    with pytest.warns(UserWarning, match="step_tensor"):
        Dataset.range(9).filter(lambda x: x <= progress.step)


def test_the_curriculum_is_exact_behind_a_deep_prefetch():
    pairs = Dataset.range(9).map(lambda x: (x, {"twice": 2 * x}))
    kept = curriculum(pairs, lambda pair, step: pair[0] <= step, batch_size=3)
    expected = ss.Curriculum(range(9), lambda x, step: x <= step, batch_size=3, steps=range(20))
    assert take(kept.map(lambda x, _: x).batch(3).prefetch(100), 20) == list(expected)


def test_the_start_may_be_a_variable():
    start = v1.Variable(5, dtype=tf.int64)
    kept = curriculum(Dataset.range(9), tf.equal, batch_size=2, start_step=start)
    assert take(kept.batch(2), 2, one_shot=False) == [[5, 5], [6, 6]]


@pytest.mark.parametrize(
    ("replay", "first"), [(True, [1, 2, 3]), (False, [0, 1, 2]), (None, [0, 1, 2])]
)
def test_a_later_start_goes_on_from_its_position(replay, first, caplog):
    # The steps 0 to 2 take [0, 0, 0], [1, 0, 1] and [2, 0, 1]; then come [2, 3, 0] and [1, 2, 3].
    kept = curriculum(Dataset.range(9), tf.less_equal, batch_size=3, start_step=4, replay=replay)
    assert take(kept.batch(3), 1) == [first]
    assert ("pass replay=True" in caplog.text) == (replay is None)


def test_data_that_fits_only_later_steps_needs_no_replay():
    start = v1.Variable(5, dtype=tf.int64)
    kept = curriculum(
        Dataset.range(5, 9), tf.equal, batch_size=2, start_step=start, max_rejections=9
    )
    assert take(kept.batch(2), 2, one_shot=False) == [[5, 5], [6, 6]]


@pytest.mark.parametrize("resource", [True, False])
def test_the_curriculum_follows_a_resume_that_comes_after_its_initializer(
    resource, tmp_path, caplog
):
    history = ss.History()
    for _ in range(2):
        with tf.Graph().as_default():
            model = Model(resource)
            kept = curriculum(Dataset.range(9), tf.less_equal, batch_size=3, start_step=model.step)
            iterator = v1.data.make_initializable_iterator(kept.batch(3).prefetch(5))
            batch = iterator.get_next()
            with tf.control_dependencies([batch]):
                model.build()
            saving = [ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.AtEnd())]
            hook = TrackerHook(ss.Tracker([history, *saving]), {"batch": batch})
            ready = tf.group(v1.local_variables_initializer(), iterator.initializer)
            run(model.train_op, 4, hook, scaffold=v1.train.Scaffold(local_init_op=ready))
    expected = ss.Curriculum(range(9), lambda x, step: x <= step, batch_size=3, steps=range(8))
    assert history.window()["batch"].tolist() == list(expected)
    assert "not restored" not in caplog.text


@pytest.mark.parametrize(("size", "message"), [(3, r"50 examples.*step\] \[3"), (0, "is empty")])
def test_bad_input_neither_hangs_nor_ends_silently(size, message):
    kept = curriculum(Dataset.range(size), tf.equal, batch_size=2, max_rejections=50)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        take(kept.batch(2), 4)
