import numpy as np
import pytest

from stepsignal.adapters.private import require_names


def test_a_name_that_has_moved_is_named_with_the_versions():
    require_names(np, "1.0", np.ndarray, "shape")
    message = rf"ndarray\._gone, which numpy {np.__version__} lacks; it is tested with 1\.0"
    with pytest.raises(RuntimeError, match=message):
        require_names(np, "1.0", np.ndarray, "shape", "_gone")
