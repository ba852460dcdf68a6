import threading

import pytest

from stepsignal.storage.snapshots.worker import Job


@pytest.fixture
def release(monkeypatch):
    """Hold back all that a background save does, until the test sets this event."""
    event, run = threading.Event(), Job.run
    monkeypatch.setattr(Job, "run", lambda job: (event.wait(60), run(job)))
    yield event
    event.set()
