"""The places in which a resume looks, as the ranks share them, and what a node's leader finds in each."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import msgspec

from relight._base.errors import StorageError
from relight._base.parallel import run_each
from relight._native import commits, parts, schema
from relight._native.commits import Commit, Scan
from relight._native.lineage import Lineage
from relight._native.topology import on_leaders
from relight._ranks.world import Meeting
from relight._run import placeholder, resume_candidates
from relight._run.resume_candidates import Held, Holdings, RootLocation, Start
from relight._storage import Folder
from relight._storage.local import LocalFolder


class Site(NamedTuple):
    """One place, such as the run's folder, on all nodes. Each place has nodes of its own.

    Attributes:
        folder: The place as this rank sees it.
        leaders: For each rank, the first that sees the same folder.
        is_durable: False for snapshots. If those can't be restored, the run may start afresh.
        may_be_shared: Whether a node may see there what another node has found, as in a mirror.
    """

    folder: Folder
    leaders: Sequence[int]
    is_durable: bool = True
    may_be_shared: bool = False


class NearPlace(Protocol):
    """A place that a resume prefers to the run's folder, such as the nodes' memory."""

    def open(self, meeting: Meeting, scans: Sequence[Scan]) -> tuple[Site, Sequence[Commit]]:
        """Collective, and called once the run's folder is locked. Its leaders pass the `scans` of the durable places.

        Returns:
            The site, and on its leaders the checkpoints of this run that are anywhere below its folder. Peer copies
            beside them are found by the caller. They have to stay as they are until the resume has ended.
        """

    def adopt(self, lineage: Lineage, sequence: int) -> int:
        """The run goes on in this lineage. Returns the sequence number to count on from, which is at least that."""

    def note_durable(self, commit: Commit) -> None:
        """Called on each leader of the run's folder with the checkpoint that it has just published."""


class Opened(NamedTuple):
    """What the nodes have found in all places.

    Attributes:
        sites: The places, nearest first. After any near ones come the run's folder, and then its mirror.
        folder_place: The position of the run's folder among them.
        by_node: What each leader has found, by its rank. Only rank 0 gets this.
        newest: The highest sequence number in it.
        has_rival: Whether some lock was taken from a writer that may still be running.
    """

    sites: list[Site]
    folder_place: int
    by_node: dict[int, Holdings]
    newest: int
    has_rival: bool

    def start_with(self, lineage: Lineage) -> Start:
        return resume_candidates.start_with(self.by_node, lineage, self.folder_place)


def survey(
    meeting: Meeting,
    sites: list[Site],
    near: Sequence[Sequence[Commit]],
    scans: Sequence[Sequence[Scan]],
    has_rival: bool,
    mirror_problem: str | None,
) -> Opened:
    """Collective. Brings together on rank 0 what the leaders have found.

    Args:
        near: The checkpoints that this rank has found in each near place.
        scans: Its scans of each durable place that it leads and could read.
        mirror_problem: Why it couldn't read the mirror, if other nodes have to make up for that.
    """
    world = meeting.world
    by_leader: dict[int, Holdings] = {}

    def own_holdings() -> bytes:
        roots = [_with_roots_beside(found) for found in near]
        roots += [[root for scan in found for root in _roots_in_scan(scan)] for found in scans]
        holdings = _holdings_of(sites, world.rank, roots, [scan for found in scans for scan in found])
        if scans and not any(held.is_durable and not held.partial for held in holdings.held):
            holdings.placeholder = placeholder.find(sites[len(near)].folder)
        holdings.is_complete = not scans or len(roots) == len(sites)
        holdings.has_rival = has_rival
        holdings.mirror_problem = mirror_problem
        return msgspec.msgpack.encode(holdings)

    def summarise(answers: dict[int, bytes]) -> tuple[int, bool]:
        for leader, answer in answers.items():
            by_leader[leader] = msgspec.msgpack.decode(answer, type=Holdings)
        resume_candidates.require_mirror_or_whole_checkpoint(by_leader)
        newest = max((held.sequence for holdings in by_leader.values() for held in holdings.held), default=0)
        return newest, any(holdings.has_rival for holdings in by_leader.values())

    leading = {leader for site in sites for leader in site.leaders}
    reporters = [rank if rank in leading else 0 for rank in range(world.size)]
    newest, any_has_rival = on_leaders(meeting, reporters, own_holdings, summarise)
    return Opened(sites, len(near), resume_candidates.without_cut_first_save(by_leader), newest, any_has_rival)


def _holdings_of(
    sites: Sequence[Site], rank: int, roots: Sequence[Sequence[Commit]], scans: Sequence[Scan]
) -> Holdings:
    """What a leader tells rank 0. `roots` has a list for each site that it has read."""
    held = [
        Held.of(
            commit, RootLocation(place, rank, path_within(site.folder, commit.folder), commit.name), site.is_durable
        )
        for place, (site, found) in enumerate(zip(sites, roots, strict=False))
        for commit in found
    ]
    newest = max((commit for found in roots for commit in found), key=Commit.order, default=None)
    rootless = []
    if not any(scan.commits for scan in scans):
        rootless = commits.with_our_files(folder for scan in scans for folder in scan.rootless)
    return Holdings(
        held=held,
        lineage=Lineage.of(newest.root) if newest else Lineage(),
        unreadable={str(folder): str(error) for scan in scans for folder, error in scan.unreadable},
        rootless={str(folder): schema.step_of(folder.name) or 0 for folder in rootless},
    )


def path_within(top: Folder, folder: Folder) -> tuple[str, ...]:
    """The names that lead from `top` down to `folder`, which was reached from it by `child`."""
    prefix = top.path_of("")
    assert folder.location.startswith(prefix)
    return tuple(folder.location.removeprefix(prefix).split("/"))


def _with_roots_beside(found: Sequence[Commit]) -> list[Commit]:
    """Adds the replaced roots and the peer copies that lie beside a node's own roots."""
    spanning = [commit for commit in found if commit.root.spans_nodes]
    if not spanning:
        return list(found)
    more = run_each(lambda commit, _: parts.beside(commit), spanning, spanning[0].folder.threads)
    return [*found, *(other for others in more for other in others)]


def _roots_in_scan(scan: Scan) -> list[Commit]:
    """Every root that a scan leads to. Damage to a node's own root doesn't spoil its copies of other nodes' parts."""
    beside_damaged = [root for each in scan.unreadable for root in parts.roots_in(each.folder)]
    return _with_roots_beside(scan.commits) + beside_damaged


def scan_node_folders(folders: Iterable[Folder]) -> list[Scan]:
    """Reads the `node-N` folders that no node of this job writes. Whole checkpoints there are another run's."""
    scans = map(commits.scan, folders)
    return [scan for scan in scans if any(commit.root.spans_nodes for commit in scan.commits)]


def find_sharers(meeting: Meeting, mirror: Folder | None, leaders: Sequence[int]) -> list[int]:
    """Collective. The leaders that see the same mirror as rank 0. The others have it on a disk of their own."""
    if not any(leaders) or not isinstance(mirror, LocalFolder):
        return sorted(set(leaders))
    first = mirror.child(schema.node_folder(0))

    def leave_probe() -> str:
        name = schema.probe_name(schema.new_attempt(), 0)
        with contextlib.suppress(StorageError):  # Whoever opens the mirror next says what is wrong with it.
            if not first.leads_nowhere():
                first.create()
                first.write(name, b"")
        return name

    def sees_probe() -> bool:
        with contextlib.suppress(StorageError):
            return first.stat(probe) is not None
        return False

    def collect(answers: dict[int, bool]) -> list[int]:
        with contextlib.suppress(StorageError):
            first.delete([probe])
        return [leader for leader, is_seen in answers.items() if is_seen]

    probe = meeting.ask_first(leave_probe)
    return on_leaders(meeting, leaders, sees_probe, collect)


def scan_rest_of_mirror(
    mirror: Folder, own: Scan, leaders: Sequence[int], rank: int, sharers: Sequence[int]
) -> list[Scan]:
    """Reads what no other leader reads in a mirror: what was written by other nodes, or by this one under other ranks.

    `own` is the scan of the folder that `rank` writes there, and `sharers` are as `find_sharers` gives them.
    """
    if not any(leaders):
        return scan_node_folders(own.nodes)
    if rank != 0 and rank in sharers:
        return []
    top = commits.scan(mirror)
    read = set(map(schema.node_folder, sharers if rank in sharers else [rank]))
    return [top, *scan_node_folders(folder for folder in top.nodes if folder.name not in read)]
