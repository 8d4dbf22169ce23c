"""SIGKILL at random moments: nothing that was reported durable is lost, no mix loads, and debris doesn't pile up."""

import collections
import functools
import random

import pytest
from support import victims
from support.campaigns import noting, report
from support.killing import Killer, alone
from support.stamped import debris_in, new_state, stamps_in

import relight

pytestmark = pytest.mark.timeout(3600)

Campaign = collections.namedtuple("Campaign", "kills store ranks victim options mirror", defaults=[None])
CAMPAIGNS = {
    "disk, keep one": Campaign(200, "disk", 1, victims.train, {"keep": 1}),
    "disk, streamed and compressed": Campaign(
        100, "disk", 1, victims.train, {"keep": 2, "background": False, "compress": True}
    ),
    "disk, incremental and mirrored": Campaign(150, "disk", 1, victims.train, {"keep": 1, "incremental": True}, "disk"),
    "disk, one folder": Campaign(150, "disk", 1, victims.overwrite, {}),
    "minio, keep one": Campaign(100, "minio", 1, victims.train, {"keep": 1, "incremental": True}),
    "minio, one folder": Campaign(50, "minio", 1, victims.overwrite, {}),
    "minio as the mirror": Campaign(50, "disk", 1, victims.train, {"keep": 2}, "minio"),
    "disk, two ranks": Campaign(100, "disk", 2, victims.train, {"keep": 1}),
    "disk, three ranks, one folder": Campaign(50, "disk", 3, victims.overwrite, {}),
    "minio, two ranks": Campaign(50, "minio", 2, victims.train, {"keep": 1}),
}


@pytest.mark.filterwarnings("ignore:Resumed .* but not exactly", "ignore:.*kill in a run.s first save")
@pytest.mark.parametrize("name", CAMPAIGNS)
def test_kill_loses_nothing_that_was_durable(tmp_path, request, scale, ranks, name):
    kills, store, n, victim, options, mirror = CAMPAIGNS[name]
    stores = {"disk": tmp_path} | ({"minio": request.getfixturevalue("bucket")} if "minio" in name else {})
    places = [f"{stores[store]}/run", *([f"{stores[mirror]}/mirror"] if mirror else [])]
    options = options | ({"mirror": places[1]} if mirror else {})
    killer, counts = Killer(tmp_path / "journal", random.Random(name)), collections.Counter()
    newest = [0] * len(places)
    for life in range(1, scale(kills) + 1):
        start = functools.partial(
            alone if n == 1 else functools.partial(ranks.outcomes, n),
            *(victim, killer.journal, places[0], life * 1000, options),
        )
        with noting(f"kill {life}"):
            notes = killer.kill(start, n)
            counts[[value for event, value in notes if event in ("begin", "doing")][-1]] += 1
            assert all(int(value) == newest[0] for event, value in notes if event == "resumed")
            newest[0] = max([newest[0], *(int(value) for event, value in notes if event == "durable")])
            for side, place in enumerate(places):
                stamps = [0, *stamps_in(place)]
                assert stamps == sorted(stamps) and stamps[-1] >= newest[side]
                newest[side] = stamps[-1]
                # Ranks leave empty probes before a save can clear anything. The last check covers those.
                debris = [names for key, names in debris_in(place).items() if key and "probe" not in names[0]]
                assert len(debris) <= 1, debris
                counts["left debris"] += bool(debris)
    report(f"{scale(kills)} kills, {name}", counts)

    if victim is victims.overwrite:
        relight.save(new_state(1), places[0])
    else:
        with relight.Checkpointer(places[0], {"stamp": 0}, **options) as checkpointer:
            checkpointer.save(checkpointer.resume().step + 1)
    for place in places:
        assert not debris_in(place)
        assert len(relight.list_checkpoints(place)) <= options.get("keep", 1)
