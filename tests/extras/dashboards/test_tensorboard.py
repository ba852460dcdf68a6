import io
import json
import math
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.hparams import metadata

import stepsignal as ss
from dashboard_runs import (
    MARKUP,
    ODD_CONFIG,
    pixels,
    tracker_for,
    train,
    train_and_be_refused,
    train_branch,
    train_on_tokens,
    train_parent,
    train_with_media,
)
from helpers import DictControls, contents
from stepsignal.sinks.dashboards.names import Names


@pytest.fixture(autouse=True)
def files_in_order(monkeypatch):
    """Files of one second are read in the order of a counter's text, which puts 10 before 9."""
    from tensorboard.summary.writer import event_file_writer

    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(0))


def board(**options):
    return ss.TensorBoard("events", **options)


def read():
    return event_accumulator.EventAccumulator("events", {"images": 0, "histograms": 0}).Reload()


def scalars(tag):
    return [(event.step, event.value) for event in read().Scalars(tag)]


def shown(tag):
    """Each text, as the page shows it."""
    for event in plugin_event_accumulator.EventAccumulator("events").Reload().Tensors(tag):
        page = ElementTree.fromstring(markdown_to_safe_html(event.tensor_proto.string_val[0]))
        assert [part.tag for part in page.iter()] == ["pre", "code"]
        yield event.step, page[0].text.rstrip("\n")


def test_each_step_is_shown_once_after_a_resume():
    state = train(board(), 2)
    train(board(), 3, state)
    train(board(), 2, state, scale=10)
    assert scalars("loss") == [(1, 1), (2, 2), (3, 30), (4, 40)]
    assert scalars("eval/accuracy") == [(2, 0.5), (4, 0.5)]


@pytest.mark.parametrize(("x", "unit"), [("step", 1), ("seen", 10)])
@pytest.mark.parametrize("same_sink", [False, True])
def test_a_restart_from_step_0_replaces_the_run(x, unit, same_sink):
    sink = board(x=x)
    train_on_tokens(sink, 3)
    train_on_tokens(sink if same_sink else board(x=x), 2)
    assert scalars("loss") == [(unit, 1), (2 * unit, 2)]
    assert (scalars("before"), scalars("after")) == ([(0, 1)], [(2 * unit, 1)])


def test_a_first_start_hides_nothing_of_another_writer():
    train(board(), 2, theirs=1)
    (file,) = Path("events").iterdir()
    file.rename(file.with_suffix(""))
    train(board(), 1)
    assert scalars("theirs") == [(1, 1), (2, 1)]


def test_a_run_that_only_reports_hides_no_training():
    state = train(board(), 2)
    train(board(), 2, state)
    train(board(), 0, state)
    train(board(), 0)
    assert len(scalars("loss")) == 4


def test_a_finished_run_that_reports_again_shows_it_once():
    state = train(board(), 2)
    with next(Path("events").iterdir()).open("ab") as file:
        file.write(b"\xff" + bytes(20))  # a record that a kill has cut off
    train(board(), 0, state)
    assert (scalars("loss"), scalars("eval/accuracy")) == ([(1, 1), (2, 2)], [(2, 0.5)])


def test_x_goes_on_after_a_resume():
    state = train_on_tokens(board(x="seen"), 2)
    train_on_tokens(board(x="seen"), 3, state)
    train_on_tokens(board(x="seen"), 1, state)
    assert scalars("loss") == [(10, 1), (20, 2), (30, 3)]
    assert (scalars("before"), scalars("after")) == ([(0, 1), (20, 1)], [(20, 1), (30, 1)])


def test_an_x_that_cannot_be_drawn_loses_no_value(caplog):
    with ss.Tracker([board(x="x")], flush_every=1) as tracker:
        for x in (None, 2**60 + 1, 3, math.nan, "a", 10**30):
            tracker.record(loss=1, x=x)
    assert [step for step, _ in scalars("loss")] == [0] + [2**60 + 1] * 5
    for warning in ("no row has had", "goes back", "not always a finite number"):
        assert caplog.text.count(warning) == 1


def test_a_count_that_a_resume_forgets_erases_nothing():
    train(board(x="seen"), 1, train(board(x="seen"), 1, seen=49.6), seen=5)
    assert scalars("loss") == [(50, 1), (50, 2)]


@pytest.mark.parametrize(("x", "error"), [(3, TypeError), ("", ValueError)])
def test_x_must_be_a_name(x, error):
    with pytest.raises(error, match="x must"):
        board(x=x)


def test_the_config_is_hparams_and_text():
    with ss.Tracker([board()], config=ODD_CONFIG) as tracker:
        tracker.config["late"] = 1
        tracker.record(loss=1)
        state = tracker.state_dict()
    train(board(), 1, state, config={"lr": 0.2})
    (content,) = read().PluginTagToContent("hparams").values()
    found = metadata.parse_session_start_info_plugin_data(content).hparams
    found = {key: getattr(one, one.WhichOneof("kind")) for key, one in found.items()}
    assert "hunter2" not in found.pop("api_key")
    assert found == {
        "lr": 0.1,
        "model.depth": 2,
        "model.sizes": "[1, 2]",
        "model.bias": True,
        "late": 1,
        "model.act": "null",
        "../top@1": "up",
        "long": "x" * 7000,
        "seed": str(2**63 + 1),
    }
    texts = [(step, json.loads(text)) for step, text in shown("config/text_summary")]
    assert texts == [(1, tracker.config), (2, {"lr": 0.2})]


def test_media_are_shown_once_after_a_resume():
    import PIL.Image

    train_with_media(board)
    events = read()
    assert events.Tags()["scalars"] == []
    for prefix, shades in (("", {1: 10, 2: 21, 3: 31}), ("eval/", {1: 51})):
        images = events.Images(f"{prefix}image")
        assert [(one.step, one.width, one.height) for one in images] == [(n, 3, 2) for n in shades]
        for one in images:
            decoded = PIL.Image.open(io.BytesIO(one.encoded_image_string))
            assert np.array_equal(decoded, pixels(shades[one.step]))
        found = [(one.step, one.histogram_value) for one in events.Histograms(f"{prefix}weights")]
        assert [(step, sum(one.bucket), one.min, one.max) for step, one in found] == [
            (step, shade, 0, shade - 1) for step, shade in shades.items()
        ]
        assert list(shown(f"{prefix}sample")) == [
            (step, f"{shade}{MARKUP}".replace("\r", "\n")) for step, shade in shades.items()
        ]


def test_a_huge_integer_and_a_broken_name_do_not_end_training():
    with tracker_for([board()]) as tracker:
        tracker.record({"a\udc80": 10**400, "text": ss.Text("\udc80")})
    assert scalars("a\\udc80") == [(1, math.inf)]


def test_many_names_that_clash_take_one_try_each():
    class Counting(Names):
        tries = 0

        def _is_free(self, given):
            self.tries += 1
            return super()._is_free(given)

    names = Counting("a tool", lambda name: "x")
    assert len({names.of(str(number)) for number in range(500)}) == 500
    assert names.tries < 1000


def test_a_restart_that_trains_nothing_does_not_relabel_the_run():
    for rate in (0.1, 0.5):
        options = {"controls": DictControls(), "total_steps": 2, "config": {"lr": rate}}
        with ss.Tracker([board(), *ss.defaults("run", accept_changes=True)], **options) as tracker:
            for _ in tracker.steps():
                tracker.record(loss=1.0)
    assert [json.loads(text) for _, text in shown("config/text_summary")] == [{"lr": 0.1}]


def test_a_refused_resume_changes_nothing():
    train_and_be_refused(board)


@pytest.mark.parametrize("is_of_earlier_release", [False, True])
def test_a_branch_leaves_its_parents_folder_alone(is_of_earlier_release):
    train_parent(ss.TensorBoard("parent/events"))
    if is_of_earlier_release:
        (file,) = Path("parent/events").iterdir()
        file.rename(file.with_name("events.out.tfevents.1.host.stepsignal"))
    before = contents("parent")
    for wrap in (ss.Background, lambda sink: sink):
        with pytest.raises(ValueError, match="TensorBoard another folder"):
            train_branch(wrap(ss.TensorBoard("parent/events")))
    train_branch(board())
    assert (scalars("loss"), contents("parent")) == ([(3, 3), (4, 4)], before)


def test_a_branch_that_has_lost_its_snapshots_begins_again_in_its_own_folder():
    train_parent(ss.History())
    train_branch(board())
    shutil.rmtree("branch")
    train_branch(board())
    assert scalars("loss") == [(3, 3), (4, 4)]
