import pytest

import stepsignal as ss
from stepsignal.adapters.beside import load_state, save_state


def test_a_state_is_loaded_only_for_its_own_step(tmp_path):
    path, tracker = str(tmp_path / "state.json"), ss.Tracker()
    assert not load_state(tracker, path, 7)
    save_state(ss.Tracker(start_step=7), path)
    with pytest.warns(UserWarning, match="of step 7, and the checkpoint of step 9"):
        assert not load_state(tracker, path, 9)
    assert tracker.step == 0
    assert load_state(tracker, path, 7)
    assert tracker.step == 7


@pytest.mark.parametrize("text", ['{"step": ', "[]", ""])
def test_a_damaged_state_is_named(text, tmp_path):
    (tmp_path / "state.json").write_text(text)
    with pytest.raises(ValueError, match="state.json is damaged.*remove it"):
        load_state(ss.Tracker(), str(tmp_path / "state.json"), 7)
