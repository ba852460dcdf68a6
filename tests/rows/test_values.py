import dataclasses
import enum
from collections import namedtuple

import numpy as np
import pytest

import stepsignal as ss
from helpers import recorded, timeless
from stepsignal.testing import FakeDevice


class Mode(str, enum.Enum):
    WARM = "warm"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (True, True),
        (2**70, 2**70),
        (1 + 2j, 1 + 2j),
        (Mode.WARM, "warm"),
        (np.int64(2**62 + 1), 2**62 + 1),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.float16(0.5), 0.5),
        (np.float64(0.1), 0.1),
        (np.bool_(True), True),
        (np.array(3.5), 3.5),
        (np.str_("a"), "a"),
    ],
)
def test_scalars_become_exact_python_values(value, expected):
    (row,) = recorded({"x": value}).rows()
    assert row["x"] == expected
    assert type(row["x"]) is type(expected)


def test_a_value_is_kept_as_it_was_at_the_call():
    history, buffer, mapping = ss.History(), np.zeros(2, np.float32), {"n": 1}
    with ss.Tracker([history]) as tracker:
        tracker.record(mapping, x=buffer)
        buffer += 1
        mapping["n"] = 2
    assert history.window()["x"].tolist() == [[0, 0]]
    assert history.window()["x"].dtype == np.float32
    assert history.window()["n"].tolist() == [1]


def test_nested_mappings_flatten():
    history = ss.History()
    with ss.Tracker([history]) as tracker:
        tracker.record({"a": {"b": {"step": 1}}}, mapping=2)
        tracker.record(x=np.ones(1), c={"d": 3})
    assert history.window().names == ("a/b/step", "mapping", "x", "c/d")


def test_names_and_shapes_may_change():
    window = recorded({"a": 1}, {"b": np.zeros(2)}, {"a": 2.5, "b": np.zeros(3)})
    assert window["a"].tolist() == [1, 2.5]
    assert window.steps_of("a").tolist() == [1, 3]
    assert window["b"].dtype == object
    assert [value.shape for value in window["b"]] == [(2,), (3,)]
    assert "b" not in window.rows()[0]


@pytest.mark.parametrize("values", [[2**53 + 1, 0.5], [2**63 + 1, -1], ["1", 1], ["a\0", "b"]])
def test_a_column_of_mixed_kinds_alters_no_value(values):
    assert recorded(*({"x": value} for value in values))["x"].tolist() == values


def test_a_window_cannot_be_changed_through_what_it_hands_out():
    window = recorded({"loss": 1.0, "x": np.zeros(2)})
    for array in (window["loss"], window.steps, window.rows()[0]["x"]):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 5
    window.rows()[0].clear()
    assert window.rows()[0]["loss"] == 1.0
    with pytest.raises(KeyError, match="'los'.*'loss'"):
        window["los"]


def test_record_loop_gives_a_row_per_step_or_only_the_last():
    history = ss.History()
    with ss.Tracker([history]) as tracker:
        tracker.record_loop(2, each={"loss": np.array([3.0, 2.0])}, last={"lr": 0.1})
        tracker.record_loop(5, last={"loss": 1.0})
    common = {"epoch": 0, "phase": "train"}
    assert timeless(history.window()) == [
        {"step": 1, "loss": 3.0, **common},
        {"step": 2, "loss": 2.0, "lr": 0.1, **common},
        {"step": 7, "loss": 1.0, **common},
    ]


@dataclasses.dataclass
class Scores:
    top: float
    rest: object = None


Pair = namedtuple("Pair", "left right")


class HasArray:
    def __init__(self):
        self.data = np.arange(2)

    def __array__(self, dtype=None, copy=None):
        return self.data


class HasDlpack:
    def __init__(self):
        self.data = np.arange(2)
        self.__dlpack_device__ = self.data.__dlpack_device__

    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({3: 1, np.int64(4): {5: 2}}, {"3": 1, "4/5": 2}),
        ({Mode.WARM: 1}, {"warm": 1}),
        ({"a": None, "b": {"loss": None}, "c": 1}, {"c": 1}),
        ({"a": [1, 2], "b": (0.5, np.float32(2)), "c": []}, {"a": [1, 2], "b": [0.5, 2], "c": []}),
        ({"a": [[1, 2**60 + 1], [0.5, 1]]}, {"a": [[1, 2**60 + 1], [0.5, 1]]}),
        ({"a": [2**70, 1]}, {"a": [2**70, 1]}),
        (Pair(1, Scores(0.5)), {"left": 1, "right/top": 0.5}),
        (Scores(0.5, [{"a": 1}, Pair(2, None)]), {"top": 0.5, "rest/0/a": 1, "rest/1/left": 2}),
    ],
)
def test_containers(given, expected):
    window = recorded(given, given)
    assert {name: window[name].tolist()[1] for name in window.names} == expected


@pytest.mark.parametrize("kind", [HasArray, HasDlpack])
def test_an_unknown_library_is_read_through_numpys_protocols(kind):
    if not hasattr(np, "from_dlpack") and kind is HasDlpack:
        pytest.skip("this NumPy has no DLPack")
    history, value = ss.History(), kind()
    with ss.Tracker([history]) as tracker:
        tracker.record(x=value)
        value.data += 1
    assert history.window()["x"].tolist() == [[0, 1]]


@pytest.mark.parametrize("protocol", ["__cuda_array_interface__", "__array__", "__dlpack__"])
@pytest.mark.parametrize("error", [TypeError, BufferError, OSError])
def test_an_array_on_an_unknown_device_is_refused_until_it_is_registered(protocol, error):
    def refuse(self, *arguments, **options):
        raise error("it is on another device")

    kind = type("Far", (), {protocol: refuse, "shape": (), "dtype": np.dtype("f")})
    history = ss.History()
    with ss.Tracker([history]) as tracker:
        with pytest.raises(TypeError, match="'x'.*Far.*register_array_type"):
            tracker.record(x=kind())
        ss.register_array_type(kind, copy=lambda _: 0.5, fetch=list)
        tracker.record(x=kind())
    assert (tracker.step, history.window()["x"].tolist()) == (1, [0.5])


def test_a_list_of_device_values_waits_for_its_window():
    history, device = ss.History(), FakeDevice()
    with ss.Tracker([history]) as tracker:
        tracker.record(x=[device.run()["loss"].copy(), device.run()["loss"], 7])
        tracker.record_loop(2, each={"y": [device.run()["loss"].copy(), device.run()["loss"]]})
        assert device.waits == 0
    assert history.window()["x"].tolist() == [[1, 1 / 2, 7]]
    assert history.window()["y"].tolist() == [1 / 3, 1 / 4]
