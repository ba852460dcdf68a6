"""A machine is lost at each call to the store, and the run starts again on an empty one."""

import itertools
import json
import multiprocessing
import os
import signal
import tempfile
import traceback
from pathlib import Path

import pytest

import faults
import programs
import stepsignal as ss
from helpers import DictControls, timeless
from stepsignal.storage.snapshots.opening import storage_for
from stepsignal.storage.snapshots.template import Template
from stores import Calls, ToyStore, files_at, put
from systems import needs_fork

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore:.*fork")]

PLAIN = programs.Program(batches=3, epochs=2, validations=("body",), saves=("step",))
PROGRAMS = {
    "alone": PLAIN,
    "rollback": programs.Program(batches=6, epochs=1, flush_every=1, spike_at=4, saves=("step",)),
    "group": programs.Program(**{**vars(PLAIN), "ranks": 2}),
    "sharded": programs.Program(**{**vars(PLAIN), "ranks": 2, "is_sharded": True}),
}
STRANGERS = ("snapshots/notes.txt", "snapshots/2/notes.txt", "best/card.md", "run.jsonl.parts/a")


def run_rank(program, url, group, lost_at):
    """Train on an empty disk. The job is killed at this rank's change number ``lost_at``."""
    tempfile.tempdir = tempfile.mkdtemp(dir=".")
    changes = itertools.count(1)

    def before(verb, url):
        if verb in ("write", "delete") and next(changes) == lost_at:
            os.killpg(0, signal.SIGKILL)

    Calls().before = before
    script = programs.Script(program, Path(url), group=group)
    with faults.quiet():
        script.run()
    Path(f"model-{script.model.rank}").write_text(json.dumps(script.model.state))


def start(program, url, lost_at=None, lost_rank=0):
    """Run the job in a process group of its own, and return whether it has come to its end."""
    leader = os.fork()
    if not leader:
        try:
            os.setpgid(0, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            ends = multiprocessing.Pipe()
            other = os.fork() if program.ranks > 1 else None
            rank = int(other == 0)
            signal.alarm(50)
            ends[1 - rank].close()
            group = faults.PipeGroup(rank, ends[rank]) if program.ranks > 1 else None
            run_rank(program, url, group, lost_at if rank == lost_rank else None)
            os._exit(bool(other and os.waitpid(other, 0)[1]))
        finally:
            traceback.print_exc()
            os._exit(1)
    status = os.waitpid(leader, 0)[1]
    assert status in (0, signal.SIGKILL), "it failed of something else"
    return status == 0


def outcome(program, url):
    best = DictControls()
    best.load_weights = lambda path: best.state.update(json.loads(Path(path).read_text())[0])
    rows = [timeless(ss.read_run(url, phase)) for phase in ("train", "eval", "report")]
    return {
        "models": [Path(f"model-{rank}").read_text() for rank in range(program.ranks)],
        "rows": [[programs.timeless(row) for row in phase] for phase in rows],
        "best": program.validations and (ss.load_snapshot(f"{url}/best", best).step, best.state),
    }


def leftovers(url):
    """Return the files that neither a manifest nor the run file's index names."""
    files = files_at(url)
    named = {name for name in files if name.endswith(("lease.json", "index.json", "meta.json"))}
    for name, content in files.items():
        folder = name.rpartition("/")[0]
        if name.endswith("snapshot.json"):
            manifest = json.loads(content)
            listed = [*manifest["files"], "snapshot.ended"]
            named.update([name], (f"{folder}/{manifest['data']}/{one}" for one in listed))
        elif name.endswith("index.json"):
            series = [one for one, count in json.loads(content)["series"] for _ in range(count)]
            named.update(f"{folder}/{at:08}-{one}.part" for at, one in enumerate(series))
    return set(files) - named


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "name", "lost_rank", "stride"),
    [
        ("toy", "alone", 0, 1),
        ("toy", "rollback", 0, 5),
        ("toy", "group", 0, 11),
        ("toy", "sharded", 0, 7),
        ("toy", "sharded", 1, 3),
        ("s3", "alone", 0, 23),
    ],
)
def test_a_restart_on_an_empty_disk_equals_an_uninterrupted_run(
    kind, name, lost_rank, stride, url_in
):
    """It is lost at every ``stride``-th write or deletion, or at each one if WHOLE is set."""
    program = PROGRAMS[name]
    faults.warm_up()
    url = url_in(kind)
    start(program, url)
    expected = outcome(program, url)
    for lost_at in itertools.count(1, 1 if os.environ.get("WHOLE") else stride):
        url = url_in(kind)
        for stranger in STRANGERS:
            put(f"{url}/{stranger}", b"mine")
        if start(program, url, lost_at, lost_rank):
            break
        for folder in storage_for(Template(f"{url}/snapshots/{{step}}")).list().folders[:1]:
            assert not folder.position[0] or len(ss.read_run(url)) >= folder.position[0]
        assert start(program, url)
        assert outcome(program, url) == expected, lost_at
        assert leftovers(url) == set(STRANGERS), lost_at
    print(f"the job has made fewer than {lost_at} changes")
    assert lost_at > (5 if lost_rank else 30)


@pytest.mark.parametrize("lost_at", [25, 45, 65])
def test_listings_that_are_out_of_date_lose_nothing(lost_at, url_in, monkeypatch):
    whole, url = url_in("toy"), url_in("toy")
    start(PLAIN, whole)
    expected = outcome(PLAIN, whole)
    monkeypatch.setattr(ToyStore, "listings", {})
    files_at(url)
    assert storage_for(Template(f"{url}/snapshots/{{step}}")).list().folders == []
    start(PLAIN, url, lost_at)
    stale = storage_for(Template(f"{url}/snapshots/{{step}}")).list().folders
    start(PLAIN, url)
    monkeypatch.setattr(ToyStore, "listings", None)
    assert outcome(PLAIN, url) == expected
    first_steps = [
        one["first_step"] for one in json.loads(files_at(url)["run.meta.json"])["starts"]
    ]
    assert first_steps[-1] == max([0, *(folder.position[0] for folder in stale)])
    assert stale or lost_at == 25
