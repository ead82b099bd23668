"""What passes between an engine and the lower tiers of its prefix cache: host memory and disk.

Each rank keeps its own share of every entry. It takes transfers in order with its plans, and does
their slow parts on threads. A transfer with a `job` gets one `Outcome` from each rank.
"""

from collections.abc import Callable
from enum import IntEnum

from msgspec import Struct

STATE = -1
"""The part that is a snapshot of the recurrent state. The others are numbers of cache groups."""

FLUSH_SECONDS = 60
"""How long an engine that is closing may go on writing to disk."""

Name = tuple[bytes, int]
"""An entry's key and part."""


class Tier(IntEnum):
    """Where an entry is. Of several ranks' answers, the least counts."""

    ABSENT = 0
    DISK = 1
    HOST = 2


class Offloading(Struct, frozen=True):
    """What the engine knows of the tiers of all its ranks."""

    identity: str
    """A digest of all that shapes an entry, other than its request: weights, kernels, layout."""
    entry_bytes: dict[int, int]
    """The size of an entry, by part."""
    has_disk: bool
    ranks: int = 1

    def __add__(self, other: "Offloading") -> "Offloading":
        # A rank's keys and values depend on every other rank's weights and kernels.
        identity = f"{self.identity} {other.identity}"
        sizes = {part: size + other.entry_bytes[part] for part, size in self.entry_bytes.items()}
        return Offloading(identity, sizes, self.has_disk, self.ranks + other.ranks)

    def of_one(self, replicas: int) -> "Offloading":
        """One replica's part. Its entries still depend on the others' experts."""
        sizes = {part: size // replicas for part, size in self.entry_bytes.items()}
        return Offloading(self.identity, sizes, self.has_disk, self.ranks // replicas)


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """A page or a snapshot, and its place in the device's pool."""

    key: bytes
    """The digest of the prefix that it ends."""
    part: int
    place: int

    @property
    def name(self) -> Name:
        return self.key, self.part


class Keep(Struct, tag=True):
    """Entries that the disk should have too. They count as just used, the first one last."""

    entries: list[Entry]


class Evict(Struct, tag=True):
    """Entries that the next plan may overwrite, and that move down a tier."""

    entries: list[Entry]


class Drop(Struct, tag=True):
    """Entries that the next plan may overwrite, and that are not worth moving."""

    entries: list[Entry]


class Find(Struct, tag=True):
    """A question: which tier has each of these entries?"""

    job: int
    names: list[Name]
    unbroken: list[int]
    """The parts that are of no use after a gap. The search ends at the first gap in one."""


class Load(Struct, tag=True):
    """Entries to copy to their places, which no plan uses until the job ends or is cancelled."""

    job: int
    entries: list[Entry]
    evicted: list[Entry]
    """What those places hold now, and moves down a tier first."""


class CancelLoads(Struct, tag=True):
    """The end of every load so far: later plans may use their places."""


class Restart(Struct, tag=True):
    """The news that the device's cache is empty. Loads are cancelled."""

    identity: str
    """The identity of entries from now on. Those of another are no longer found."""


class Clear(Struct, tag=True):
    """The command to delete every entry of the present identity, in every tier."""

    job: int


class Close(Struct, tag=True):
    """The last transfer. Its outcome comes once the disk has all that it should keep."""

    job: int


Transfer = Keep | Evict | Drop | Find | Load | CancelLoads | Restart | Clear | Close


class Usage(Struct, frozen=True, array_like=True):
    """The figures of one rank's tiers. All but the first are totals since it started."""

    host_bytes: int = 0
    written_bytes: int = 0
    dropped_bytes: int = 0
    disk_errors: int = 0


class Outcome(Struct, frozen=True):
    """A rank's answer to a job, or with job 0, only news of its usage."""

    rank: int
    usage: Usage
    job: int = 0
    tiers: bytes = b""
    """The `Tier` in which each entry was found, or from which it was loaded."""
    seconds: float = 0.0
    error: str | None = None


OnOutcome = Callable[[Outcome], None]
