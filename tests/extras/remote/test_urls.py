"""The readers and the command at a URL, and the URLs that are refused."""

import contextlib
import csv
import io
import json
import sys
import traceback

import fsspec
import pytest

import stepsignal as ss
from helpers import DictControls, run_python
from s3_server import SECRET
from stepsignal.cli.follow import Follower
from stepsignal.cli.main import main
from stepsignal.storage.runfile import parts
from stores import files_at, put

MAKERS = [ss.JsonLines, ss.defaults, ss.read_run, lambda url: ss.load_snapshot(url, DictControls())]


def write(url, losses, start=0, **options):
    with ss.Tracker([ss.JsonLines(f"{url}/run.jsonl")], start_step=start, **options) as tracker:
        for loss in losses:
            tracker.record(loss=loss)


def command(capsys, *arguments):
    status = main(arguments)
    return status, "".join(capsys.readouterr())


@pytest.mark.parametrize("kind", ["memory", "s3"])
def test_each_command_takes_a_url(kind, url_in, capsys):
    url = url_in(kind)
    for rate, losses in ((0.1, [3, 2]), (0.2, [3, 1, 4])):
        write(f"{url}/{rate}", losses, config={"lr": rate})
    status, text = command(capsys, "compare", url, "--by", "loss", "--json")
    ranking = [(run["path"], run["best"], run["config"], run["status"]) for run in json.loads(text)]
    assert ranking[0] == (f"{url}/0.2/run.jsonl", 1, {"lr": 0.2}, "finished")
    assert (status, len(ranking)) == (0, 2)
    assert "steps 1 to 3, in 3 rows" in command(capsys, "summary", f"{url}/0.2")[1]
    assert command(capsys, "plot", url, "-o", f"{url}/runs.png")[0] == 0
    assert command(capsys, "export", f"{url}/0.1", "-o", f"{url}/a.csv")[0] == 0
    files = files_at(url)
    assert [row["loss"] for row in csv.DictReader(io.StringIO(files["a.csv"].decode()))] == [
        "3",
        "2",
    ]
    assert files["runs.png"].startswith(b"\x89PNG")
    if sys.version_info >= (3, 8):
        assert "step 3" in command(capsys, "watch", f"{url}/0.2")[1]
        assert ss.read_runs(url).groupby("config/lr").size().tolist() == [2, 3]
    status, text = command(capsys, "summary", f"{url}/nothing")
    assert (status, text) == (1, f"stepsignal: {url}/nothing: No such file or directory\n")
    run = f"{url}/0.1/run.jsonl"
    assert "is the run file itself" in command(capsys, "export", run, "-o", run)[1]


def test_watch_reads_only_new_parts_and_follows_a_resume(url, calls):
    write(url, [1, 1])
    with contextlib.closing(Follower(f"{url}/run.jsonl", "loss")) as follower:
        follower.catch_up()
        write(url, [2, 2], start=2)
        del calls.seen[:]
        follower.catch_up()
        assert (follower.points()[1], len(calls.urls("read", ".part"))) == ([1, 1, 2, 2], 1)
        write(url, [3], start=1)
        follower.catch_up()
        assert follower.points() == ([1, 2], [1, 3])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_whole_file_that_was_copied_there_is_read(url, encoding, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 50)
    write(".", [1, 2, 3])
    with open("run.jsonl") as file:
        put(f"{url}/run.jsonl", file.read().replace("\n", "\r\n\r\n").encode(encoding))
    assert ss.read_run(url)["loss"].tolist() == [1, 2, 3]


def test_what_is_not_a_run_is_named_by_its_url_and_left_alone(url):
    put(f"{url}/run.jsonl", b"a,b\n")
    with pytest.raises(ValueError, match=f"{url}/run.jsonl, line 1: not a run file"):
        write(url, [1])
    assert files_at(url) == {"run.jsonl": b"a,b\n"}
    put(f"{url}/run.jsonl.parts/index.json", b'{"version": 1, "series": [["../a", 1]]}')
    with pytest.raises(ValueError, match="index.json is damaged"):
        ss.read_run(url)


def test_a_file_url_is_a_local_path(tmp_path):
    write(tmp_path.as_uri(), [1])
    assert len(ss.read_run("run.jsonl")) == 1


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize(
    "url",
    [
        "ftp://me:hunter2@127.0.0.1/a",
        "s3://key:hunt/er2@bucket/a",
        "https://hunter2@127.0.0.1/a",
        "s3://bucket/a?signature=hunter2",
        "simplecache::ftp://me:hunter2@127.0.0.1/a",
    ],
)
def test_a_url_with_a_credential_is_refused_without_showing_it(make, url):
    with pytest.raises(ValueError, match="a password or a query|a chain of URLs") as caught:
        make(url)
    assert "er2" not in str(caught.value)


@pytest.mark.parametrize("make", MAKERS)
def test_a_missing_package_is_named(make, monkeypatch):
    with pytest.raises(ModuleNotFoundError, match="gs://bucket/a.* needs another package.*gcsfs"):
        make("gs://bucket/a")
    with pytest.raises(ValueError, match="fsspec does not know, 's4'"):
        make("s4://bucket/a")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ModuleNotFoundError, match="the extra 'remote'"):
        make("s3://bucket/a")


def start(callbacks):
    with ss.Tracker(callbacks, controls=DictControls()):
        pytest.fail("it has begun")


@pytest.mark.parametrize(
    "use",
    [
        lambda url: start(ss.defaults(url)),
        lambda url: start([ss.Resume(f"{url}/{{step}}")]),
        lambda url: start([ss.Snapshot(f"{url}/last", ss.AtEnd())]),
        *MAKERS[2:],
    ],
)
@pytest.mark.parametrize("cause", ["no bucket named", "cannot .*(ignature|Forbidden|denied)"])
def test_a_missing_bucket_or_permission_is_an_early_error(use, cause, url_in, s3, monkeypatch):
    url = url_in("s3") + ("-not" if "bucket" in cause else "")
    if "bucket" not in cause:
        monkeypatch.setitem(fsspec.config.conf["s3"], "key", "test")
        monkeypatch.setitem(fsspec.config.conf["s3"], "secret", f"{SECRET}-wrong")
    with pytest.raises(OSError, match=cause) as caught:
        use(f"{url}/run")
    assert SECRET not in "".join(traceback.format_exception(caught.type, caught.value, caught.tb))
    assert not (s3.root / url[len("s3://") :] / "run").exists()


@pytest.mark.parametrize("verb", ["write", "delete"])
def test_a_store_that_may_only_be_read_is_refused_before_the_first_step(verb, url, calls):
    def before(own, url):
        if own == verb:
            raise PermissionError("denied at https://me:hunter2@127.0.0.1/?token=hunter2")

    calls.before = before
    with pytest.raises(
        OSError, match=f"{url}/run.jsonl cannot be used.*cannot {verb}.*denied"
    ) as caught:
        start(ss.defaults(url))
    assert "hunter2" not in str(caught.value)
    assert (caught.value.__cause__, caught.value.__suppress_context__) == (None, True)


@pytest.mark.own_process
@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), signal.SIGTERM)", "sys.exit()"])
def test_a_process_that_ends_has_uploaded_its_run_and_left_no_copy(
    ending, url_in, s3, tmp_path, monkeypatch
):
    url = url_in("s3")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    # With a name, the driver needs a thread to look it up, and Python starts none at exit.
    address = s3.variables["FSSPEC_S3_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
    monkeypatch.setenv("FSSPEC_S3_ENDPOINT_URL", address)
    code = f"""
    import os, pathlib, signal, sys
    import fsspec
    import stepsignal as ss
    from stepsignal.storage.remote import patience

    patience.PATIENCE_SECONDS = 1
    anew = dict(force_close=True, keepalive_timeout=None, use_dns_cache=False)
    fsspec.config.conf["s3"]["config_kwargs"] = dict(connector_args=anew)
    controls = ss.Controls(save=lambda path: pathlib.Path(path).write_text("w"), load=print)
    tracker = ss.Tracker(ss.defaults({url!r}), controls=controls)
    tracker.begin("train")
    for step in range(1, 9):
        tracker.record(loss=1.0)
        if step == 5:
            {ending}
        tracker.safe_point()
    """
    result = run_python(code, tmp_path)
    assert "Traceback" not in result.stderr, result.stderr
    files = files_at(url)
    assert ss.read_run(url).steps.tolist() == [1, 2, 3, 4, 5]
    assert "snapshots/5/snapshot.json" in files or "exit" in ending
    assert not any(SECRET.encode() in content for content in files.values())
    assert list((tmp_path / "temporary").rglob("model")) == []
