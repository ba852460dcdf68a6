import pytest
from hypothesis import settings

pytest.register_assert_rewrite("helpers")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
