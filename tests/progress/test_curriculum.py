import itertools
import operator
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepsignal as ss


def make(examples=(0, 1, 2, 3), keep=operator.le, batch_size=2, steps=range(4)):
    return ss.Curriculum(examples, keep, batch_size=batch_size, steps=steps)


def test_it_cycles_and_keeps_by_step():
    curriculum = make()
    assert list(curriculum) == list(curriculum) == [[0, 0], [1, 0], [1, 2], [3, 0]]
    assert [curriculum[index] for index in range(len(curriculum))] == list(curriculum)
    assert pickle.loads(pickle.dumps(curriculum))[-1] == [3, 0]
    with pytest.warns(UserWarning, match="shuffle=False"):
        assert curriculum[1] == [1, 0]


@given(st.lists(st.integers(0, 9)), st.integers(1, 5), st.integers(0, 14), st.integers(1, 3))
def test_a_later_range_gives_the_same_batches(examples, size, start, stride):
    whole = list(make([*examples, 0], batch_size=size, steps=range(12)))
    later = make([*examples, 0], batch_size=size, steps=range(start, 12, stride))
    assert list(later) == whole[start::stride]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": lambda example, step: step < 2}, "at step 2, keep rejected every"),
        ({"examples": []}, "empty"),
        ({"examples": iter([0, 0, 0])}, "at step 1, the examples ran out"),
        ({"examples": itertools.count(1)}, "at step 0, keep rejected 1000000"),
        ({"steps": range(3, 0, -1)}, "must rise"),
        ({"batch_size": 0}, "at least 1"),
    ],
)
def test_bad_input_neither_hangs_nor_ends_silently(options, message):
    with pytest.raises(ValueError, match=message):
        list(make(**options))


def test_a_dataset_ends_at_its_length_although_it_never_raises():
    class Endless:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            assert index < 4
            return index

    options = {"batch_size": 3, "steps": range(2)}
    assert list(ss.Curriculum(Endless(), lambda *_: True, **options)) == [[0, 1, 2], [3, 0, 1]]
    with pytest.raises(ValueError, match="rejected every example"):
        list(ss.Curriculum(Endless(), lambda *_: False, **options))
