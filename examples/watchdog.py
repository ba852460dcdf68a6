"""A callback that logs every thread's stack when no step has ended for some time.

Choose a time that is longer than your slowest compilation or save. A thread cannot run while native
code holds Python's lock. For such a hang, call ``faulthandler.dump_traceback_later(seconds)`` at
each step instead.
"""

import logging
import sys
import threading
import time
import traceback

import stepsignal as ss


class Watchdog(ss.Callback):
    def __init__(self, seconds):
        self.seconds = seconds

    def __enter__(self):
        self.steps, self.closed = 0, threading.Event()
        threading.Thread(target=self.watch, daemon=True).start()

    def __exit__(self, *details):
        self.closed.set()

    def on_step_end(self, tracker):
        self.steps += 1  # an evaluation's batches count too

    def watch(self):
        seen = 0
        while not self.closed.wait(self.seconds):
            if self.steps == seen:
                stacks = map(traceback.format_stack, sys._current_frames().values())
                text = "\n".join(map("".join, stacks))
                logging.warning("no step has ended for %g seconds:\n%s", self.seconds, text)
            seen = self.steps


if __name__ == "__main__":
    with ss.Tracker([Watchdog(1)]) as tracker:
        tracker.record(loss=1.0)
        time.sleep(2.5)  # the log will point at this line
