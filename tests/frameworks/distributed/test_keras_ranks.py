from pathlib import Path

import pytest

from group_contract import ranks_of, run_all


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_fit_on_two_ranks_with_a_group_and_without(backend, tmp_path):
    codes, output = run_all(ranks_of(Path(__file__).with_name("keras_ranks.py"), backend), tmp_path)
    assert codes == [0, 0], output
