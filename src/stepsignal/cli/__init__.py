"""The ``stepsignal`` command. It reads a row at a time, so memory does not grow with a run."""
