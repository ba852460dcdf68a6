"""The merge of whole blocks, against that of one value at a time."""

import math

import numpy as np
import pytest

import stepsignal as ss
from stepsignal.groups.averaging import Message, merge_messages, values_to_merge
from stepsignal.groups.blocks import pack
from stepsignal.process.rank import process_rank
from stepsignal.rows.rules import Rules
from stepsignal.rows.table import Table, to_columns

RULES = [None, "mean", "sum", "max", "min", "last", ss.Weighted("n")]
KINDS = {
    "float": [0.1, 0.1, 2.5, -3.0, math.inf, math.nan],
    "same": [0.1],
    "int": [0, 1, 7, -2],
    "bool": [True, False],
}


def merged(of_ranks, rules, packs):
    messages = []
    for rows in of_ranks:
        steps = range(1, len(rows) + 1)
        shared = values_to_merge([("train", Table(steps, steps, steps, to_columns(rows)))], rules)
        blocks = pack(shared) if packs else {}
        messages.append(Message(("flush", 4), shared, None, 0.0, "", "", blocks))
    result = merge_messages(rules, messages).shared
    return {
        (name, step): value
        for (_, name), (steps, values) in result.items()
        for step, value in zip(steps.tolist(), getattr(values, "tolist", lambda v=values: v)())
    }


@pytest.mark.parametrize("seed", range(60))
def test_blocks_change_nothing(seed):
    random = np.random.RandomState(seed)
    given = {f"{kind} {n}": rule for kind in KINDS for n, rule in enumerate(RULES)}
    rules = Rules({name: rule for name, rule in given.items() if rule})

    def row():
        choices = {name: KINDS[name.split()[0]] for name in given}
        own = {name: one[random.randint(len(one))] for name, one in choices.items()}
        return {**own, "n": int(random.randint(3))}

    of_ranks = [[row() for _ in range(4)] for _ in range(random.choice([2, 3, 40]))]
    if seed % 3 == 0:
        of_ranks[-1][1].pop(random.choice([*given, "n"]))
    quick, plain = merged(of_ranks, rules, True), merged(of_ranks, rules, False)
    assert quick == pytest.approx(plain, rel=1e-12, abs=1e-12, nan_ok=True)
    assert {quick[key] for key in quick if key[0] in ("same 0", "same 1", "same 6")} == {0.1}
    exact = [key for key in plain if key[0][-1] in "02345"]
    assert [type(quick[key]) for key in exact] == [type(plain[key]) for key in exact]


@pytest.mark.parametrize(("task", "rank"), [("chief", 1), ("worker", 3), ("evaluator", 6)])
def test_tensorflows_tasks_have_ranks_of_their_own(task, rank, monkeypatch):
    cluster = '{"ps": ["a"], "worker": ["b", "c"], "chief": ["d", "e"]}'
    monkeypatch.setenv(
        "TF_CONFIG", f'{{"cluster": {cluster}, "task": {{"type": "{task}", "index": 1}}}}'
    )
    assert process_rank() == rank
