import random
from dataclasses import replace

import pytest

from trainrelay.recipe.sections.retention import RetentionConfig
from trainrelay.registry.alias import Move, former_holders
from trainrelay.retention.plan import (
    AliasHistory,
    FinishedRun,
    Inventory,
    OwnVersion,
    Place,
    make_plan,
    obsolete_files,
)

RUNS = [FinishedRun(f"r{n}", f"night@{n}", n) for n in range(1, 10)]
VERSIONS = [OwnVersion("m", n, Place(f"r{n}", "versions/a")) for n in range(1, 10)]
STORE = Inventory(RUNS, VERSIONS, registered={("m", n) for n in range(1, 10)})


def freed(runs=None, versions=None, latest=None, **changes):
    plan = make_plan(
        replace(STORE, **changes), RetentionConfig(runs=runs, versions=versions), latest
    )
    return [int(each.started) for each in plan.runs], [each.number for each in plan.versions]


def kept_versions(**changes):
    return sorted(set(range(1, 10)) - set(freed(versions=0, **changes)[1]))


def promotions(*numbers):
    return [Move("promote", a, b, "") for a, b in zip([None, *numbers], numbers, strict=False)]


def test_each_limit_frees_the_oldest_of_its_own_kind():
    assert freed() == ([], [])
    assert freed(runs=7) == ([1, 2], [])
    assert freed(versions=6) == ([], [1, 2, 3])
    assert freed(runs=9, versions=20) == ([], [])
    assert freed(runs=0)[0] == list(range(1, 10))


def test_an_old_run_that_has_just_finished_counts_as_the_newest():
    assert freed(runs=7, latest="r1")[0] == [2, 3]


def test_each_model_keeps_its_own_newest_versions():
    other = [OwnVersion("other", n, Place("r1", f"versions/{n}")) for n in (1, 2)]
    plan = make_plan(replace(STORE, versions=[*VERSIONS[6:], *other]), RetentionConfig(versions=2))
    assert [(each.model, each.number) for each in plan.versions] == [("m", 7)]


def test_each_alias_keeps_its_holder_and_three_rollback_targets_that_exist():
    champion = AliasHistory("m", "champion", 8, promotions(1, 2, 3, 5, 6, 8))
    assert kept_versions(aliases=[champion]) == [3, 5, 6, 8]
    assert kept_versions(aliases=[champion, AliasHistory("m", "canary", 4)]) == [3, 4, 5, 6, 8]
    assert kept_versions(aliases=[replace(champion, model="other")]) == []
    assert 2 in kept_versions(aliases=[champion], registered=STORE.registered - {("m", 5)})
    assert kept_versions(aliases=[replace(champion, holder=9)]) == [5, 6, 8, 9]  # moved by hand
    assert kept_versions(aliases=[replace(champion, holder=None)]) == [5, 6, 8]


def test_a_move_under_way_keeps_both_its_ends_and_the_targets_of_either():
    moves = promotions(1, 2, 3, 4, 5, 6)
    assert kept_versions(aliases=[AliasHistory("m", "a", 5, moves, False)]) == [2, 3, 4, 5, 6]
    moves.append(Move("rollback", 6, 5, ""))
    assert kept_versions(aliases=[AliasHistory("m", "a", 5, moves, False)]) == [2, 3, 4, 5, 6]
    assert kept_versions(aliases=[AliasHistory("m", "a", 5, moves, True)]) == [2, 3, 4, 5]


def test_three_rollbacks_go_where_they_would_have_gone_without_a_prune():
    def roll_back(moves, present, times):
        moves = list(moves)
        for _ in range(times):
            targets = [n for n in former_holders(moves, moves[-1].to) if n in present]
            moves += [Move("rollback", moves[-1].to, to, "") for to in targets[:1]]
        return moves

    everything, generator = range(1, 10), random.Random(0)
    for _ in range(300):
        moves = promotions(1)
        for number in generator.choices(everything, k=12):
            if generator.random() < 0.25:
                moves = roll_back(moves, everything, 1)
            elif number != moves[-1].to:
                moves.append(Move("promote", moves[-1].to, number, ""))
        kept = kept_versions(aliases=[AliasHistory("m", "a", moves[-1].to, moves)])
        paths = ([move.to for move in roll_back(moves, each, 3)] for each in (kept, everything))
        assert next(paths) == next(paths) and len(kept) <= 4


@pytest.mark.parametrize(
    "change",
    [
        {"awaits_approval": True},
        {"run_has_finished": False},
        {"has_stage": True},
        {"announced_moves": {"champion": 1}},
    ],
)
def test_a_version_in_use_is_kept(change):
    store = replace(STORE, versions=[replace(VERSIONS[0], **change), VERSIONS[1]])
    plan = make_plan(store, RetentionConfig(versions=0))
    assert ([each.number for each in plan.kept], plan.versions) == ([1], [VERSIONS[1]])


def test_a_move_that_was_announced_and_lost_keeps_nothing():
    loser = replace(VERSIONS[0], announced_moves={"a": 1})
    store = replace(STORE, versions=[loser], aliases=[AliasHistory("m", "a", 2, promotions(2))])
    assert make_plan(store, RetentionConfig(versions=0)).versions == [loser]


def test_copies_and_sources_are_kept():
    assert kept_versions(copied={Place("r2", "versions/a"), Place("r3", "versions/b")}) == [2]
    assert kept_versions(sources={"models:/m/4", "models:/other/5"}) == [4]
    sources = {"run:r1", "run:r2", "run:r3"}
    copied = {Place("r4", "exports/a"), Place("r5", "versions/a")}
    assert freed(runs=4, sources=sources, copied=copied)[0] == [5]


def test_what_an_earlier_prune_decided_is_finished_and_takes_no_place():
    runs = [*RUNS[:2], replace(RUNS[2], is_freed=True)]
    versions = [*VERSIONS[:2], replace(VERSIONS[2], is_freed=True, awaits_approval=True)]
    plan = make_plan(Inventory(runs, versions), RetentionConfig(runs=2, versions=2))
    assert (plan.runs, plan.versions) == (runs[2:], versions[2:])
    aliased = Inventory(runs, versions, [AliasHistory("m", "by-hand", 3)])
    assert make_plan(aliased, RetentionConfig(versions=2)).versions == []


def test_files_go_only_if_nothing_kept_lies_in_them():
    folders = "registered", "freed", "unknown"
    paths = [f"versions/{each}/{name}" for each in folders for name in ("model", "report.json")]
    paths += ["versions/partial/model", "checkpoints/a/b", "exports/a/b", "code/a.py", "logs/1"]

    def obsolete(run_is_freed):
        return obsolete_files(
            paths,
            run_is_freed=run_is_freed,
            freed_folders={"versions/freed", "versions/registered"},
            registered_folders={"versions/registered"},
            exported={"versions/freed/model"},
        )

    assert obsolete(False) == ["versions/freed/report.json"]
    assert obsolete(True) == [
        *("checkpoints/a/b", "exports/a/b", "versions/freed/model"),
        *("versions/freed/report.json", "versions/partial/model"),
    ]
