import cProfile
from itertools import accumulate

import numpy as np
import pytest
import tensorflow as tf

import stepsignal as ss
from stepsignal.adapters.ascend import NPUOutputTensorHook, TellMeStepOrLossHook
from stepsignal.adapters.tensorflow import Outfeed, TrackerHook
from tf_model import Model, quartering, run, session, v1


class TestTellMeStepOrLoss:
    def test_the_constructor_sets_only_what_it_was_given(self, signal_variables):
        with pytest.raises(ValueError, match="neither"):
            TellMeStepOrLossHook(total_step=5)
        assert signal_variables() == {}
        TellMeStepOrLossHook(step="global_step:0", total_step=1e3)
        assert signal_variables() == {"STEP_NOW": "0", "TOTAL_STEP": "1000"}
        TellMeStepOrLossHook(loss="loss:0", final_loss=2)
        assert (signal_variables()["LOSS_NOW"], signal_variables()["TARGET_LOSS"]) == ("0.0", "2.0")

    def test_numbers_may_be_given_as_text(self, signal_variables):
        TellMeStepOrLossHook("global_step:0", "200", "loss:0", "0.5")
        assert (signal_variables()["TOTAL_STEP"], signal_variables()["TARGET_LOSS"]) == (
            "200",
            "0.5",
        )

    @pytest.mark.parametrize("total", [-1, 2.5, 2**32, "many", "2.5", float("nan")])
    def test_a_total_that_the_runtime_cannot_parse_is_refused(self, total, signal_variables):
        with pytest.raises((TypeError, ValueError), match="total_step must"):
            TellMeStepOrLossHook(step="global_step:0", total_step=total)
        assert signal_variables() == {}

    @pytest.mark.parametrize("form", ["resource", "reference", "float vector"])
    def test_both_are_current_after_every_run(self, form, signal_variables):
        model = Model(resource=form != "reference").build()
        step = tf.cast([model.step], tf.float32) if form == "float vector" else "global_step:0"
        with session(TellMeStepOrLossHook(step, loss="loss:0")) as monitored:
            for done, loss in enumerate(quartering(1, 30), 1):
                monitored.run(model.train_op)
                assert signal_variables()["STEP_NOW"] == str(done)
                assert float(signal_variables()["LOSS_NOW"]) == loss
        assert signal_variables()["STEP_NOW"] == "30"

    def test_a_resumed_run_tells_its_step_before_the_first_run(self, signal_variables, tmp_path):
        loop = Model().loop(900)
        run(loop, 1, checkpoint_dir=str(tmp_path))
        with session(TellMeStepOrLossHook("global_step:0"), checkpoint_dir=str(tmp_path)) as again:
            assert signal_variables() == {"STEP_NOW": "900"}
            again.run(loop)
            assert signal_variables() == {"STEP_NOW": "1800"}

    def test_a_step_that_is_no_whole_number_is_refused(self, signal_variables):
        with pytest.raises(ValueError, match="whole number"):
            run(Model().build().train_op, 1, TellMeStepOrLossHook(tf.constant(2.5)))


class TestOutputTensor:
    @pytest.mark.parametrize(("every", "lengths"), [(10, [10, 10, 5]), (0, [25])])
    def test_the_lists_are_exact_and_the_users_to_keep(self, every, lengths):
        model, calls = Model().build(), []
        hook = NPUOutputTensorHook(
            {"step": "global_step:0", 7: model.loss}, None, calls.append, every
        )
        assert isinstance(hook, v1.train.LoggingTensorHook)
        run(model.train_op, 25, hook)
        assert [len(rows) for rows in calls] == lengths
        expected = [{"step": step, 7: loss} for step, loss in enumerate(quartering(1, 25), 1)]
        assert [row for rows in calls for row in rows] == expected

    def test_values_are_what_the_session_would_give(self):
        tensors = {
            "half": tf.constant(0.1, tf.float16),
            "brain": tf.cast([1.5], tf.bfloat16),
            "int": tf.constant([[1, 2]], tf.int32),
            "bytes": tf.constant(b"a\xff\0"),
            "texts": tf.constant(["a\0", "é"]),
        }
        calls = []
        with session(NPUOutputTensorHook(tensors, output_fn=calls.append)) as monitored:
            expected = monitored.run(tensors)
        for tag, value in calls[0][0].items():
            assert type(value) is type(expected[tag])
            assert np.asarray(value).dtype == np.asarray(expected[tag]).dtype
            assert np.all(value == expected[tag])
        assert calls[0][0]["bytes"] == b"a\xff\0"

    @pytest.mark.parametrize("kind", [iter, set, lambda names: dict.fromkeys(names).keys()])
    def test_any_iterable_will_do(self, kind):
        model, calls = Model().build(), []
        hook = NPUOutputTensorHook(kind(["weight:0"]), kind([model.train_op]), calls.append)
        run(model.train_op, 2, hook)
        assert calls == [[{"weight:0": 0.5}, {"weight:0": 0.25}]]

    def test_without_tensors_nothing_is_called(self):
        model, calls = Model().build(), []
        run(model.train_op, 2, NPUOutputTensorHook(None, model.train_op, calls.append, 1))
        assert calls == []

    @pytest.mark.parametrize("others", [{}, {"loss": "loss:0"}])
    def test_a_tensor_that_lacks_its_feed_is_named(self, others):
        model, labels = Model().build(), v1.placeholder(tf.float64, [], name="labels")
        with session(NPUOutputTensorHook({"error": model.loss - labels, **others})) as monitored:
            monitored.run(model.train_op, {labels: 1})
            with pytest.raises(ValueError, match="'error' needs the placeholder 'labels'"):
                monitored.run(model.train_op)

    def test_a_chain_of_tensors_is_walked_a_fixed_number_of_times(self):
        def calls_for(length):
            with tf.Graph().as_default():
                model, rows, profile = Model().build(), [], cProfile.Profile()
                chain = list(accumulate([model.loss, *[1.0] * length]))
                profile.runcall(
                    run, model.train_op, 1, NPUOutputTensorHook(chain, None, rows.extend)
                )
            assert list(rows[0].values()) == list(range(1, length + 2))
            return sum(entry.callcount for entry in profile.getstats())

        assert calls_for(400) < 4 * calls_for(100)

    def test_a_list_with_names_and_dependencies(self):
        model, calls = Model().build(), []
        counter = v1.get_variable("counter", initializer=0, trainable=False)
        tensors = ["loss:0", "weight:0", "counter:0", model.loss]
        hook = NPUOutputTensorHook(tensors, [model.train_op, counter.assign_add(1)], calls.append)
        with session(hook) as monitored:
            for _ in range(2):
                monitored.run(model.train_op)
                monitored.run(model.step)
        assert [list(row.values()) for row in calls[0]] == [[1, 0.5, 1, 1], [0.25, 0.25, 2, 0.25]]
        assert all(tag is given for tag, given in zip(calls[0][0], tensors))

    def test_without_a_function_the_rows_are_logged(self, caplog):
        run(Model().build().train_op, 2, NPUOutputTensorHook(["loss:0"]))
        logged = [one.getMessage() for one in caplog.records if one.name == "stepsignal.log"]
        assert logged == ["loss:0 = 1.0", "loss:0 = 0.25"]

    def test_an_error_loses_no_row(self):
        model, calls = Model().build(), []
        hook = NPUOutputTensorHook(["loss:0"], None, calls.append, 10)
        with pytest.raises(ZeroDivisionError), session(hook) as monitored:
            for _ in range(17):
                monitored.run(model.train_op)
            raise ZeroDivisionError
        assert [len(rows) for rows in calls] == [10, 7]

    @pytest.mark.usefixtures("control_flow")
    def test_with_an_outfeed_it_counts_steps(self):
        outfeed, calls = Outfeed(4), []
        loop = Model().loop(4, outfeed, name="step")
        run(loop, 6, NPUOutputTensorHook(outfeed, None, calls.append, 10))
        assert [len(rows) for rows in calls] == [10, 10, 4]
        assert [row["step"] for rows in calls for row in rows] == quartering(1, 24)


def test_the_callbacks_signal_is_set_before_a_sessions_first_graph(signal_variables):
    tracker, seen = ss.Tracker([ss.AscendEnvironment()]), []
    tracker.total_steps = 3
    train_op = Model().build().train_op
    scaffold = v1.train.Scaffold(init_fn=lambda *_: seen.append(signal_variables()))
    run(train_op, 1, TrackerHook(tracker), scaffold=scaffold)
    assert seen == [{"STEP_NOW": "0", "TOTAL_STEP": "3", "LOSS_NOW": "0.0"}]
