"""What reading and publishing a live step cost."""

import multiprocessing

import stepsignal as ss
from harness import measure, print_ratio, print_times

COUNT = 10_000


def read_progress(progress):
    for _ in range(COUNT):
        _ = progress.step


def read_value(value):
    for _ in range(COUNT):
        _ = value.value


def record(*callbacks):
    with ss.Tracker(callbacks) as tracker:
        for _ in range(COUNT):
            tracker.record(loss=0.5)


if __name__ == "__main__":
    with multiprocessing.Manager() as manager:
        progress, value = ss.LiveProgress(), manager.Value("q", 0)
        times = measure(
            {
                "progress.step": lambda: read_progress(progress),
                "Manager value": lambda: read_value(value),
                "publishing": lambda: record(progress),
                "bare record": record,
            }
        )
    print_times(times, COUNT)
    print_ratio("read / Manager", times["progress.step"], times["Manager value"], at_most=0.1)
    print_ratio("publishing / bare", times["publishing"], times["bare record"], at_most=1.5)
