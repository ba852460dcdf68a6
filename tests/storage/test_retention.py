"""Seeded properties of the plans for which snapshots stay."""

from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from stepsignal.storage.snapshots.folder import newest_first
from stepsignal.storage.snapshots.request import Owner, Request
from stepsignal.storage.snapshots.retention import Retention, plan_pruning, plan_replacement
from stepsignal.storage.snapshots.scores import Score

LOSS, ACCURACY = Score("min", "loss"), Score("max", "accuracy")


@dataclass(eq=False)
class Saved:
    """All that a plan may know of a snapshot."""

    position: tuple
    scores: dict
    is_kept_for_good: bool = False
    run_id: str = "own"
    path: str = ""


def gain(score, value):
    return value if score.mode == "max" else -value


steps = st.integers(0, 12)
scores = st.dictionaries(st.sampled_from([LOSS.key, ACCURACY.key]), st.integers(0, 5))
runs = st.lists(
    st.builds(Saved, st.tuples(steps, st.just(0)), scores, st.sampled_from([False] * 7 + [True])),
    unique_by=lambda saved: saved.position,
    min_size=3,
).map(newest_first)
rules = st.builds(
    lambda keep, tops, only: Retention(keep, tops, only and bool(tops)),
    st.integers(1, 3),
    st.dictionaries(st.sampled_from([LOSS, ACCURACY]), st.integers(1, 3)),
    st.booleans(),
)


def pruned(rules, own, step):
    surplus = plan_pruning(rules, own, (step, 0)).surplus
    return [saved for saved in own if saved not in surplus]


@settings(max_examples=60)
@given(rules, runs, steps)
def test_the_newest_and_the_best_stay_and_are_relied_on(rules, own, step):
    plan, left = plan_pruning(rules, own, (step, 0)), pruned(rules, own, step)
    assert plan.relied_on <= set(left)
    if not rules.has_only_scores:
        ahead = [saved for saved in own if saved.position[0] > step]
        reached = [saved for saved in own if saved not in ahead]
        assert {*ahead, *reached[: rules.keep]} <= plan.relied_on
    for score, top in rules.top_counts.items():
        count = rules.keep if rules.has_only_scores else top
        before, after = (
            sorted(gain(score, one.scores[score.key]) for one in group if score.key in one.scores)
            for group in (own, plan.relied_on)
        )
        assert after[-count:] == before[-count:]


@settings(max_examples=60)
@given(rules, runs, steps)
def test_exactly_what_other_rules_meant_to_keep_stays_besides(rules, own, step):
    watched = {score.key for score in rules.top_counts}
    protected = {
        saved
        for saved in own
        if saved.is_kept_for_good
        or not watched.issuperset(saved.scores)
        or (rules.has_only_scores and not saved.scores)
    }
    relied_on = plan_pruning(rules, own, (step, 0)).relied_on
    assert set(pruned(rules, own, step)) == protected | relied_on
    if rules.has_only_scores:
        most = rules.keep * len(watched)
    else:
        ahead = sum(saved.position[0] > step for saved in own)
        most = ahead + rules.keep + sum(rules.top_counts.values())
    assert len(relied_on) <= most


@settings(max_examples=60)
@given(rules, runs, steps)
def test_a_second_pruning_finds_nothing_and_neither_does_one_without_keep(rules, own, step):
    assert plan_pruning(rules, pruned(rules, own, step), (step, 0)).surplus == []
    assert pruned(rules._replace(keep=None), own, step) == own


@given(scores, scores, st.booleans(), st.booleans(), st.sampled_from(["own", "own", "other"]))
def test_a_replacement_deletes_no_score_for_good(old_scores, new, same_step, unchanged, run_id):
    old = Saved((3, 0), old_scores, run_id=run_id)
    position = (3 if same_step else 4, 0)
    request = Request("s", position, Owner("own", False), new, "{}", {}, (), False, True)
    plan = plan_replacement(request, old, unchanged)
    assert plan_replacement(request, None, unchanged) == (new, None, False)

    # Only the same weights of the same run may inherit a score.
    is_same_model = same_step and unchanged and run_id == "own"
    assert plan.scores == new or (is_same_model and plan.scores == {**old_scores, **new})
    if run_id != "own":
        assert (plan.displaced, plan.old_is_better) == ("another run's snapshot", False)
        return
    assert plan.displaced or old_scores.keys() <= plan.scores.keys()
    is_worse = [
        score.key in old_scores and gain(score, new[score.key]) < gain(score, old_scores[score.key])
        for score in (LOSS, ACCURACY)
        if score.key in new
    ]
    if new:
        assert plan.old_is_better == all(is_worse)
