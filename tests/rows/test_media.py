import json
import math

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepsignal as ss
from helpers import DictControls, remote_array_type

RGB = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3)


def delivered(value):
    with ss.Tracker() as tracker:
        tracker.report(x=value)
    return tracker.latest["x"]


def pixels_of(path):
    with PIL.Image.open(path) as image:
        return np.array(image)


@pytest.mark.parametrize(
    "given",
    [RGB, RGB.transpose(2, 0, 1), RGB[None], RGB / 255, RGB.tolist(), PIL.Image.fromarray(RGB)],
)
def test_every_layout_gives_the_same_picture(given):
    assert np.array_equal(delivered(ss.Image(given)).pixels, RGB)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ([0.0, 0.2, 0.4], [0, 51, 102]),
        ([-1.0, 0.0, 1.0], [0, 128, 255]),
        ([0, 500, 1000], [0, 128, 255]),
        ([True, False], [255, 0]),
        ([math.nan, 1.0, math.inf, -math.inf], [0, 255, 255, 0]),
        ([255.0, 255.0], [255, 255]),
    ],
)
def test_ranges(line, expected):
    assert delivered(ss.Image(np.array([line]))).pixels.ravel().tolist() == expected


@pytest.mark.parametrize("shape", [(5, 2, 2), (5, 1, 2, 2), (5, 2, 2, 1)])
def test_a_batch_becomes_a_grid_in_reading_order(shape):
    batch = np.arange(1, 6, dtype=np.uint8).repeat(4).reshape(shape)
    picture = delivered(ss.Image(batch)).pixels
    assert (picture.shape, picture[1::4, 1::4, 0].tolist()) == ((6, 10, 1), [[1, 2, 3], [4, 5, 0]])


@pytest.mark.parametrize("kind", [np.asarray, PIL.Image.fromarray])
def test_a_list_is_a_batch_even_of_three(kind):
    parts = [kind(np.full((2, 2), shade, np.uint8)) for shade in (1, 2, 3)]
    assert delivered(ss.Image(parts)).pixels[::4, ::4, 0].tolist() == [[1, 2], [3, 0]]


@pytest.mark.parametrize(
    "line", [np.float32([0, 0.2, 1]), np.uint16([0, 13107, 65535]), np.uint8([0, 51, 255])]
)
def test_a_pillow_image_of_one_line_in_any_depth(line):
    picture = delivered(ss.Image(PIL.Image.fromarray(line[None]))).pixels
    assert picture[..., 0].tolist() == [[0, 51, 255]]


@given(st.lists(st.floats(), max_size=20))
def test_a_histogram_counts_each_finite_number_in_its_bin(numbers):
    histogram = delivered(ss.Histogram(np.array(numbers)))
    finite, edges = [one for one in numbers if abs(one) < 1e300], histogram.edges
    places = [min(63, sum(edge <= one for edge in edges) - 1) for one in finite]
    assert histogram.counts.tolist() == [places.count(place) for place in range(64)]
    assert (np.diff(edges) > 0).all()


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (ss.Image(np.zeros(5)), TypeError, r"shape \(5,\)"),
        (ss.Image(np.zeros((2, 5, 8, 8))), TypeError, "1, 3 or 4 channels"),
        (ss.Image(np.zeros((0, 8, 8))), TypeError, r"shape \(0, 8, 8\)"),
        (ss.Image("cat.png"), TypeError, "other than real numbers"),
        (ss.Histogram({"a": 1}), TypeError, "a histogram of a mapping"),
        ([ss.Image(RGB)], TypeError, "a list of images"),
        (ss.Image(np.broadcast_to(0.0, (10**6, 10**6))), ValueError, "limit of 67,108,864 pixels"),
        (ss.Image([np.broadcast_to(0.0, (10**6, 10**6))] * 2), ValueError, "limit of 67,108,864"),
    ],
)
def test_a_refusal_names_the_value_and_loses_no_other_row(tmp_path, value, error, message):
    with ss.Tracker([ss.JsonLines(tmp_path / "run.jsonl")]) as tracker:
        tracker.record(loss=1.0)
        with pytest.raises(error, match=f"cannot record 'sample'.*{message}"):
            tracker.record(loss=2.0, sample=value)
        tracker.record(loss=3.0)
    assert ss.read_run(tmp_path / "run.jsonl")["loss"].tolist() == [1, 3]


def test_the_run_file_has_a_path_two_arrays_and_text(tmp_path):
    array = RGB.copy()
    others = ss.History(), ss.Log(ss.Every(1)), ss.Averages()
    with ss.Tracker([*ss.defaults(tmp_path, snapshot=None), *others]) as tracker:
        for _ in tracker.epochs(1):
            tracker.add(image=ss.Image(array))
            tracker.record(loss=1.0, weights=ss.Histogram([0, 0, 64]), note=ss.Text("NaN"))
            array[:] = 0
            tracker.record(loss=2.0)
    first, second = ss.read_run(tmp_path / "run.jsonl").rows()
    assert np.array_equal(pixels_of(tmp_path / first["image"]), RGB)
    assert first["weights/counts"].tolist() == [2, *[0] * 62, 1]
    assert (first["weights/edges"].tolist(), first["note"]) == (list(range(65)), "NaN")
    assert "image" not in second
    assert np.array_equal(others[0].window()["image"][0].pixels, RGB)


def test_no_name_places_an_image_outside_its_folder_or_over_another(tmp_path):
    names = [
        "../../up",
        "/tmp/x",
        "..\\x",
        "a/b",
        "a_b",
        "A_b",
        "con.x",
        "\0",
        "猫" * 300,
        "\udc80",
    ]
    with ss.Tracker([ss.JsonLines(tmp_path / "a/b/run.jsonl")]) as tracker:
        tracker.record({name: ss.Image(RGB + shade) for shade, name in enumerate(names)})
    row = json.loads((tmp_path / "a/b/run.jsonl").read_text())
    assert {path.parent for path in tmp_path.rglob("*.png")} == {tmp_path / "a/b/run.media"}
    assert [pixels_of(tmp_path / "a/b" / row[name])[0, 0, 0] for name in names] == [*range(10)]


def test_a_resume_neither_loses_nor_doubles_an_image(tmp_path):
    def train(fails_at):
        callbacks = ss.defaults(tmp_path, snapshot=ss.Every(4))
        with ss.Tracker(callbacks, controls=DictControls(w=0), total_steps=9) as tracker:
            for step in tracker.steps():
                tracker.record(loss=1 / (step - fails_at), image=ss.Image(RGB + step))
                tracker.report(sample=ss.Image(RGB + step))

    with pytest.raises(ZeroDivisionError):
        train(fails_at=7)
    train(fails_at=-1)
    for phase, name in (("train", "image"), ("report", "sample")):
        paths = ss.read_run(tmp_path / "run.jsonl", phase)[name]
        assert [pixels_of(tmp_path / path)[0, 0, 0] for path in paths] == [*range(9)]
    assert len(list((tmp_path / "run.media").iterdir())) == 18


def test_an_image_that_cannot_be_written_waits_with_its_row(tmp_path):
    (tmp_path / "run.media").touch()
    with ss.Tracker([ss.JsonLines(tmp_path / "run.jsonl")], on_sink_error="warn") as tracker:
        tracker.report(image=ss.Image(RGB))
        assert not (tmp_path / "run.jsonl").read_text()
        (tmp_path / "run.media").unlink()
    (path,) = ss.read_run(tmp_path / "run.jsonl", "report")["image"]
    assert np.array_equal(pixels_of(tmp_path / path), RGB)


def test_on_a_device_they_wait_for_their_window():
    kind, register, fetched = remote_array_type()
    register()
    history, value = ss.History(), kind(RGB.copy())
    with ss.Tracker([history], flush_every=3) as tracker:
        for _ in range(3):
            assert not fetched
            tracker.record(image=ss.Image(value), spread=ss.Histogram(value))
            value.data += 1
    rows = history.window().rows()
    found = [(row["image"].pixels[0, 0, 0], row["spread"].edges[0]) for row in rows]
    assert (found, fetched) == ([(0, 0), (1, 1), (2, 2)], [6])


def test_they_never_combine_and_stay_on_their_rank():
    class Mirror(ss.Group):
        size = 2

        def exchange(self, message, merge):
            assert ("train", "image") not in message.shared
            return merge([message, message])

    with ss.Tracker(group=Mirror(), reduce={"*": "sum"}) as tracker:
        with pytest.raises(ValueError, match="cannot combine 'image'.*it is an image"):
            tracker.add(image=ss.Image(RGB))
        tracker.record(image=ss.Image(RGB), count=1)
    assert (tracker.latest["image"].pixels.shape, tracker.latest["count"]) == (RGB.shape, 2)
