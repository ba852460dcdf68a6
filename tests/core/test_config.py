import argparse
import dataclasses
import enum
import json
import math
import pathlib
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepsignal as ss
from helpers import DictControls
from stepsignal.adapters import Adapter


def config_of(given):
    return ss.Tracker(config=given).config


@dataclasses.dataclass
class Settings:
    lr: float = 0.1
    inner: object = None


@pytest.mark.parametrize("kind", [dict, argparse.Namespace, Settings])
def test_each_kind_gives_a_copy_of_its_own(kind):
    layers = [1, 2]
    config = config_of(kind(lr=0.1, inner=kind(lr=np.float32(0.5), inner=layers)))
    layers.append(3)
    assert config == {"lr": 0.1, "inner": {"lr": 0.5, "inner": [1, 2]}}


def test_what_json_cannot_hold_becomes_the_same_text_in_every_process():
    loop = []
    loop.append(loop)
    colour = enum.Enum("Colour", "RED").RED
    given = {1: pathlib.PurePosixPath("a/b"), "n": math.nan, "set": {2, 1}, "c": colour}
    assert config_of({**given, "o": object(), "loop": loop, "a": np.eye(1, dtype=int)}) == {
        "1": "a/b",
        "n": "nan",
        "set": [1, 2],
        "c": "Colour.RED",
        "o": "<object object>",
        "loop": ["<holds itself>"],
        "a": [[1]],
    }


@given(
    st.recursive(
        st.none() | st.floats() | st.integers() | st.text() | st.binary() | st.complex_numbers(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
        max_leaves=8,
    )
)
def test_any_copy_survives_strict_json_and_a_second_copy(value):
    config = config_of({"value": value})
    assert json.loads(json.dumps(config, allow_nan=False)) == config == config_of(config)


class Client:
    def __repr__(self):
        return "Client(api_key=['a', 'hunter2 x'], retries=3)"


def test_no_secret_reaches_a_file_or_the_log(tmp_path, caplog):
    secrets = {
        "hub_token": "hunter2",
        "DB": {"Password": b"hunter2", "url": "postgres://me:hunter2@db/runs"},
        "accounts": [types.SimpleNamespace(apiKey="hunter2"), Client()],
        "urls": ["db://me@corp:a/b@hunter2@db", "https://hunter2@git.example/a"],
        "aws_secret_access_key": "hunter2",
        "secret": {"first": ["hunter2"]},
    }
    kept = {"tokenizer": "gpt2", "pad_token": 0, "use_token": True, "eos_token": None}
    for steps, extra in ((2, {}), (4, {"new_secret": "hunter2"})):
        options = {"controls": DictControls(w=0), "total_steps": steps}
        callbacks = ss.defaults(tmp_path, accept_changes=["new_secret"])
        tracker = ss.Tracker(callbacks, config={**secrets, **kept, **extra}, **options)
        tracker.config["late_token"] = "hunter2"
        with tracker:
            for _ in tracker.steps():
                tracker.record(loss=1.0)
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (b"hunter2" in written, b"postgres://***@db" in written) == (False, True)
    assert ("hunter2" in caplog.text, "new_secret" in caplog.text) == (False, True)
    assert kept.items() <= tracker.config.items()


@pytest.mark.parametrize("given", ["token=hunter2", ["lr"], Settings])
def test_another_type_is_refused_without_its_text(given):
    with pytest.raises(TypeError, match="config must be a mapping.*got a (str|list|type)$"):
        config_of(given)


@pytest.mark.parametrize("width", [1, 2])
def test_data_in_place_of_settings_is_refused(width):
    value = 0
    for _ in range(70 if width == 1 else 28):
        value = [value] * width
    with pytest.raises(ValueError, match=r"config\.data is past the limit"):
        config_of({"data": value})


@pytest.mark.parametrize("is_late", [False, True])
def test_a_resume_logs_the_differences_once(caplog, is_late):
    state = ss.Tracker(config={"lr": 0.1, "model": {"depth": 2, "width": 8}}).state_dict()
    config = {"lr": 0.1, "model": {"depth": 3}, "seed": 1}
    tracker = ss.Tracker(config=None if is_late else config)
    tracker.load_state_dict(state)
    tracker.config = config
    assert caplog.messages == [
        "the run resumes with another config: "
        "'model.depth' from 2 to 3; 'model.width' from 8 to none; 'seed' from none to 1"
    ]


@pytest.mark.parametrize(
    ("given", "may_have_drifted", "expected"),
    [
        (None, False, {"lr": 2}),
        (None, True, {"lr": 1}),
        ({}, False, {}),
        ({"a": 0}, False, {"a": 0}),
    ],
)
def test_a_trainers_arguments_serve_where_the_user_gave_none(given, may_have_drifted, expected):
    adapter = Adapter(ss.Tracker(config=given))
    adapter.offer_config({"lr": 1})
    adapter.offer_config({"lr": 2}, may_have_drifted)
    assert adapter.tracker.config == expected


def test_data_among_a_trainers_arguments_is_left_out():
    adapter, words = Adapter(ss.Tracker()), {f"word{n}": n for n in range(60_000)}
    lists = {f"list{n}": [0] * 600 for n in range(200)}
    adapter.offer_config({"stoi": words, "itos": list(words), "lr": 0.1, **lists})
    config = adapter.tracker.state_dict()["config"]
    assert (config["lr"], "stoi" in config, "list0" in config) == (0.1, False, True)


SECRET_KEYS = (
    "wandb_key OPENAI_KEY api_keys db_passwd hf_auth credentials Authorization hf_token_write "
    "secrets apiKey apikey AWSSecretKey accesstoken PassWord key2 x-api-key"
)


@pytest.mark.parametrize("key", SECRET_KEYS.split())
def test_text_under_a_secret_word_is_masked(key):
    assert config_of({key: ["hunter2", 3]}) == {key: ["***", 3]}


@pytest.mark.parametrize("key", ["tokenizer", "author", "keyword", "monkey", "secretary"])
def test_text_under_a_longer_word_stays(key):
    assert config_of({key: "gpt2"}) == {key: "gpt2"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("https://me:hunter2@host/a", "https://***@host/a"),
        ("https://host/a.tar?X-Amz-Signature=hunter2 b", "https://host/a.tar?*** b"),
        ("https://host/a?to=https://other&sig=hunter2", "https://host/a?***"),
        ("http://host:80/a?mail=me@corp&sig=hunter2", "http://***"),
        ("s3://a/1?s=hunter2,s3://a/2", "s3://a/1?***,s3://a/2"),
        ("git+https://host/package@v1 what?", "git+https://host/package@v1 what?"),
        ("train.py --hf-token=hunter2 --lr=3", "train.py --hf-token=*** --lr=3"),
        ("train.py --use-auth --api-key hunter2 -v", "train.py --use-auth --api-key *** -v"),
        ("env=HF_TOKEN='hunter2 x' b=1", "env=HF_TOKEN='***' b=1"),
        ('{"password": "hunter2", "b": 1}', '{"password": "***", "b": 1}'),
        ("Authorization=Bearer hunter2", "Authorization=***"),
        (pathlib.PurePosixPath("s3://me:hunter2@host/a?s=hunter2"), "s3:/***@host/a?***"),
        ("a=1 tokens=['a', 'hunter2'] b", "a=1 tokens=***"),
        ('password="a\\"hunter2" b', 'password="***" b'),
        ("os.environ['HF_TOKEN']='hunter2'", "os.environ['HF_TOKEN']='***'"),
        ("-H Authorization: Token hunter2", "-H Authorization: ***"),
        ([["X-Login", "Bearer hunter2"]], [["X-Login", "Bearer ***"]]),
        (
            {"http://a/b?s=1": 1, "http://a/b?s=2": 2},
            {"http://a/b?***": 1, "http://a/b?*** (1)": 2},
        ),
        (["--token", "hunter2", "--lr", "3"], ["--token", "***", "--lr", "3"]),
    ],
)
def test_a_secret_inside_text_is_masked_and_stays_the_same_when_masked_again(given, expected):
    config = config_of({"value": given})
    assert config["value"] == config_of(config)["value"] == expected


@given(st.lists(st.sampled_from([*"/:@?=,\"' ", "://", "key", "--", "a", "***"])).map("".join))
def test_masking_twice_changes_nothing_more(text):
    config = config_of({"value": text})
    assert config_of(config) == config


def test_a_run_whose_secret_release_0_2_has_stored_resumes_and_stores_it_no_more(tmp_path):
    class Login:
        def __repr__(self):
            return "Login(auth='hunter2', retries=3)"

    def train(steps):
        config = {"hf_auth": "hunter2", "login": Login()}
        options = {"controls": DictControls(w=0), "total_steps": steps}
        with ss.Tracker(ss.defaults(tmp_path), config=config, **options) as tracker:
            for _ in tracker.steps():
                tracker.record(loss=1.0)

    train(2)
    for file in (tmp_path / "snapshots/2/snapshot.json", tmp_path / "run.meta.json"):
        text = file.read_text().replace("Login(auth=***", repr(Login())).replace("***", "hunter2")
        file.write_text(text.replace('"experiments"', '"unknown"'))  # which 0.2 did not write
    train(4)
    for file in (tmp_path / "snapshots/4/snapshot.json", tmp_path / "run.meta.json"):
        assert "hunter2" not in file.read_text()
