"""What the driver and its ranks say to each other: MessagePack, never pickles.

Every command but `Forward` gets one reply, which carries the command's id.
"""

from msgspec import Struct

from octavo.core.messages import Sampling
from octavo.core.options import EngineOptions
from octavo.core.repeats import Repeats, Shortened
from octavo.core.step import Admission, Limits, Masks, StepPlan, StepResult


class Placement(Struct, frozen=True):
    """Where a launcher has put a rank."""

    host: str
    """For messages."""
    address: str
    """At which the other ranks reach it."""
    device: str
    device_offset: int = 0


class Start(Struct, tag=True):
    """Rank 0 replies with the port at which the ranks are to meet."""

    options: EngineOptions
    placements: list[Placement]


class Join(Struct, tag=True):
    port: int


class Load(Struct, tag=True):
    pass


class Forward(Struct, tag=True):
    plan: StepPlan
    """Without its admissions."""
    admissions: list[Shortened[Admission]]


def admission_repeats() -> Repeats[Admission]:
    return Repeats(sampling=Sampling())


class Sample(Struct, tag=True):
    masks: Masks


class Save(Struct, tag=True):
    folder: str
    part_bytes: int


Command = Start | Join | Load | Forward | Sample | Save


class Reply(Struct, omit_defaults=True):
    command_id: int = 0
    port: int = 0
    limits: Limits | None = None
    on_gpu: bool = False
    result: StepResult | None = None
    error: str | None = None
    fatal: bool = False
