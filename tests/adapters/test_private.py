import numpy as np
import pytest

import stepsignal as ss
from stepsignal.adapters.private import lacking, refuse_actions, require_names, warn_of_lack


def test_a_name_that_has_moved_is_named_with_the_versions():
    require_names(np, "1.0", np.ndarray, "shape")
    message = rf"ndarray\._gone, which numpy {np.__version__} lacks; it is tested with 1\.0"
    with pytest.raises(RuntimeError, match=message):
        require_names(np, "1.0", np.ndarray, "shape", "_gone")


def test_only_an_action_that_needs_the_name_is_refused():
    tracker = ss.Tracker([ss.History(), ss.Decay("lr", 0.5, ss.At(1))])
    lack = lacking(np, "1.0", np.ndarray, "_gone")
    refuse_actions(tracker, lack, "save", "load")
    refuse_actions(tracker, lacking(np, "1.0", np.ndarray, "shape"), "scale")
    with pytest.raises(ValueError, match=r"^Decay cannot work: .*ndarray\._gone"):
        refuse_actions(tracker, lack, "save", "scale")


def test_what_is_left_out_of_the_record_gets_one_warning(recwarn):
    tracker = ss.Tracker()
    for _ in range(2):
        warn_of_lack(tracker, "it is gone", "no batches")
    assert [str(warning.message) for warning in recwarn] == ["no batches: it is gone"]
