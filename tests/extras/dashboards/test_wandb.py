import html
import json
import struct
from pathlib import Path

import numpy as np
import pytest

import stepsignal as ss
from dashboard_runs import (
    ENDINGS,
    MARKUP,
    ODD_CONFIG,
    media,
    pixels,
    train,
    train_and_branch,
    train_branch,
    train_from_an_older_snapshot,
    train_on_tokens,
    train_parent,
    train_until,
)

pytestmark = pytest.mark.newer_python


@pytest.fixture
def wandb(offline):
    import wandb

    yield wandb
    wandb.teardown()


def records(wandb):
    """An offline run is a LevelDB log of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.finish()
    wandb.teardown()
    for file in sorted(Path().glob("wandb/offline-run-*/*.wandb")):
        data, at, payload = file.read_bytes(), 7, b""
        while at + 7 <= len(data):
            _, length, part = struct.unpack_from("<IHB", data, at)
            payload += data[at + 7 : at + 7 + length]
            at += 7 + length
            at += -at % 32768 if -at % 32768 < 7 else 0
            if part in (1, 4):
                yield Record.FromString(payload)
                payload = b""


def as_dict(items):
    found = {}
    for item in items:
        *outer, key = item.nested_key or [item.key]
        place = found
        for name in outer:
            place = place.setdefault(name, {})
        place[key] = json.loads(item.value_json)
    return found


def rows_of(wandb):
    return [as_dict(record.history.item) for record in records(wandb) if record.history.item]


def series(rows, name, x="step"):
    return [(row[x], row[name]) for row in rows if name in row]


def test_it_gets_each_step_in_a_run_of_its_own(wandb):
    train(ss.WandB(), 3, **{"_step": 7, "top*": 8})
    assert wandb.run is None
    rows = rows_of(wandb)
    assert series(rows, "loss") == [(1, 1), (2, 2), (3, 3)]
    assert (rows[0]["x_step"], rows[0]["top_"], rows[-1]["eval/accuracy"]) == (7, 8, 0.5)


@pytest.mark.parametrize(
    ("wrap", "every", "first"), [(None, 1, 1), (None, 25, 0), (ss.Background, 1, 0)]
)
def test_the_users_own_steps_all_stay(wandb, wrap, every, first):
    wandb.init()
    with ss.Tracker([wrap(ss.WandB()) if wrap else ss.WandB()], flush_every=10) as tracker:
        for step in range(1, 51):
            tracker.record(loss=step)
            if step % 5 == 0:
                tracker.report(score=step)
            if step % every == 0:
                wandb.log({"mine": step}, step=step - 1 + first)
    assert wandb.run is not None
    rows = rows_of(wandb)
    assert series(rows, "mine", "_step") == [(n - 1 + first, n) for n in range(every, 51, every)]
    assert series(rows, "loss") == [(n, n) for n in range(1, 51)]
    assert series(rows, "score") == [(n, n) for n in range(5, 51, 5)]
    if not wrap:  # ours did not wait for the end
        assert min(row["_step"] for row in rows if row.get("loss") == 30) < 45


def test_it_shares_a_run_whose_counter_is_ahead(wandb):
    wandb.init().log({"mine": 0}, step=1000)
    with ss.Tracker([ss.WandB()], flush_every=2) as tracker:
        for step in range(1, 7):
            tracker.record(loss=step)
            tracker.report(score=1)
            tracker.report(score=2)
            wandb.log({"mine": step})
    rows = rows_of(wandb)
    assert series(rows, "loss") == [(n, n) for n in range(1, 7)]
    assert series(rows, "score") == [(n, score) for n in range(1, 7) for score in (1, 2)]
    assert [row["mine"] for row in rows if "mine" in row] == list(range(7))


def test_a_resume_keeps_names_and_x_and_takes_the_new_config(wandb):
    names = {"損失": 1, "精度": 2, "a*": 3, "a?": 4}
    sink = ss.WandB(x="seen")
    state = train(sink, 1, config={"lr": 1}, seen=0.5, **names)
    state = train(ss.WandB(x="seen"), 1, state, config={"lr": 2}, **dict(reversed(names.items())))
    train_on_tokens(ss.WandB(x="seen"), 1, state)
    found = list(records(wandb))
    assert len({record.run.run_id for record in found if record.HasField("run")}) == 1
    axes = {record.metric.step_metric for record in found if record.metric.name == "loss"}
    assert axes == {"seen"}
    assert {as_dict(record.config.update).get("lr") for record in found} == {None, 1, 2}
    rows = sorted((row for row in rows_of(wandb) if "loss" in row), key=lambda row: row["step"])
    assert series(rows, "loss", "seen") == [(0.5, 1), (0.5, 2), (30, 3)]
    first, second = ({key: row[key] for key in row if key[:2] in ("x_", "a_")} for row in rows[:2])
    assert first == second
    assert sorted(first.values()) == [1, 2, 3, 4]


def test_a_run_that_is_finished_first_gives_one_warning(wandb, caplog):
    with ss.Tracker([ss.WandB()], flush_every=2) as tracker:
        wandb.init()
        tracker.record(loss=1)
        wandb.finish()
        for _ in range(4):
            tracker.record(loss=1)
    assert caplog.text.count("was finished before the tracker") == 1
    assert len(list(Path().glob("wandb/offline-run-*"))) == 1


def test_the_config_and_media_join_the_users_run(wandb, caplog):
    import PIL.Image

    run = wandb.init(config={"mine": 1})
    folder = Path(run.dir)
    config = {**ODD_CONFIG, "mine": 2, "_wandb": 3, "data": {"a": "wandb-artifact://a/b/c:v0"}}
    odd = ("../../up", "/root", "x" * 300)
    with ss.Tracker([ss.WandB()], config=config) as tracker:
        tracker.config["late"] = 1
        tracker.record(media(10), note="plain", grid=np.ones(2))
        tracker.report({name: media(5) for name in odd})
    expected = {**tracker.config, "mine": 1, "x_wandb": 3}
    del expected["_wandb"]
    expected["data"] = {"a": "'wandb-artifact://a/b/c:v0'"}
    assert dict(run.config) == expected
    assert "another value for 'mine'" in caplog.text
    (row,) = rows_of(wandb)
    assert not {"note", "grid"} & row.keys()
    assert np.array_equal(PIL.Image.open(folder / row["image"]["path"]), pixels(10))
    assert (sum(row["weights"]["values"]), row["weights"]["bins"][-1]) == (10, 9)
    page = (folder / row["sample"]["path"]).read_bytes().decode()
    assert page.count("<") == 2
    assert html.unescape(page[page.index(">") + 1 : -len("</pre>")]) == f"10{MARKUP}"
    assert len([file for file in folder.glob("media/**/*") if file.is_file()]) == 2 * 4


def test_each_step_is_there_once_after_a_resume_from_an_older_snapshot(wandb):
    train_from_an_older_snapshot(ss.WandB)
    rows = rows_of(wandb)
    for name in ("loss", "score"):
        assert sorted(series(rows, name)) == [(step, step) for step in range(1, 7)]


@pytest.mark.parametrize(("state", "code"), list(zip(ENDINGS, [0, 255, 1, 1])))
def test_it_agrees_with_the_meta_file_on_how_the_run_ended(wandb, state, code):
    train_until(state, ss.WandB())
    found = list(records(wandb))
    summary = as_dict(item for record in found for item in record.summary.update)
    codes = [record.exit.exit_code for record in found if record.HasField("exit")]
    assert (codes, summary["stepsignal/state"]) == ([code], state)


def test_a_branch_has_a_run_of_its_own(wandb):
    train_and_branch(ss.WandB())
    assert len({file.name for file in Path().glob("wandb/offline-run-*/*.wandb")}) == 2
    assert sorted(series(rows_of(wandb), "loss")) == [(step, step) for step in range(1, 5)]


def test_a_branch_is_kept_out_of_its_parents_run(wandb, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "trunk")
    train_parent(ss.WandB())
    with pytest.raises(ValueError, match="trunk is the parent's"):
        train_branch(ss.WandB())
    monkeypatch.delenv("WANDB_RUN_ID")
    with wandb.init(id="trunk"), pytest.raises(ValueError, match="trunk is the parent's"):
        train_branch(ss.WandB())
