import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Each `train` collects garbage, which with all that is imported takes longer than the job."""
    gc.freeze()
    yield
    gc.unfreeze()
