"""The order of the uploads when some are skipped."""

from functools import partial
from itertools import takewhile

from hypothesis import given
from hypothesis import strategies as st

from stepsignal.storage.remote import uploads


@given(
    st.lists(st.sampled_from(["periodic", "best", "run", "run"]), max_size=40), st.integers(1, 3)
)
def test_skipped_uploads_leave_the_store_safe_and_pruned(events, keep):
    """This plays the queue's order through, with the saver's view and the store as sets."""
    tasks, kept, stored, series = (
        [],
        {"periodic": [], "best": []},
        set(),
        {"periodic": 1, "best": 2},
    )

    def arrive(kind, step, best_step):
        assert not best_step or any(
            one == "best" and at >= best_step for one, at in stored | {(kind, step)}
        )
        stored.add((kind, step))

    def prune(kind, step):
        stored.discard((kind, step))
        assert any(one == kind and at > step for one, at in stored)

    for step, event in enumerate(events, 1):
        if event == "run":
            for task in [*tasks[:1], *takewhile(lambda task: task.is_pruning, tasks[1:])]:
                tasks.remove(task)
                task.run()
            continue
        best_step = kept["best"][-1][0] if kept["best"] else 0
        run = partial(arrive, event, step, best_step)
        tasks.append(uploads.Task(run, series=series[event], has_score=event == "best"))
        kept[event].append((step, tasks[-1]))
        if len(kept[event]) > keep:
            old_step, old = kept[event].pop(0)
            if old in tasks:
                tasks[tasks.index(old) :] = uploads._without_first(tasks[tasks.index(old) :])
            else:
                tasks.append(uploads.Task(partial(prune, event, old_step), is_pruning=True))
        assert len(stored) <= 2 * (2 * keep + 1)
    for task in tasks:
        task.run()
    assert stored == {(kind, step) for kind in kept for step, _ in kept[kind]}
