import pytest

from stores import Calls, s3, url_in  # noqa: F401


@pytest.fixture
def url(url_in):  # noqa: F811
    return url_in("toy")


@pytest.fixture
def calls(monkeypatch):
    return Calls(monkeypatch.setattr)


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
