"""The messages between the driver and its ranks, sent as MessagePack and never as pickles.

Every command but `Forward` and `Transfers` gets one reply, which carries the command's id.
"""

from msgspec import Struct

from octavo.core.lifecycle import ChangeOutcome, RunnerChange
from octavo.core.messages import Sampling
from octavo.core.options import EngineOptions
from octavo.core.repeats import Repeats, Shortened
from octavo.core.step import Admission, Limits, Masks, StepPlan, StepResult
from octavo.core.transfers import Outcome, Transfer


class Placement(Struct, frozen=True):
    """Where a launcher has put a rank."""

    host: str
    """The machine's name, for error messages."""
    address: str
    """The address at which the other ranks reach this one."""
    device: str
    device_offset: int = 0


class Start(Struct, tag=True):
    """The first command. Rank 0 replies with the port at which the ranks are to meet."""

    options: EngineOptions
    placements: list[Placement]


class Join(Struct, tag=True):
    """The command to form the process groups, at rank 0's port."""

    port: int


class Load(Struct, tag=True):
    """The command to load the model. The reply has `limits` and `on_gpu`."""


class Forward(Struct, tag=True):
    """The command to start the model on a plan."""

    plan: StepPlan
    """The plan without its admissions, which are sent beside it in short form."""
    admissions: list[Shortened[Admission]]


def admission_repeats() -> Repeats[Admission]:
    return Repeats(sampling=Sampling())


class Sample(Struct, tag=True):
    """The command to sample for the last plan. The reply has `result`."""

    masks: Masks


class Save(Struct, tag=True):
    """The command to write the weights to a folder, in files of about `part_bytes`."""

    folder: str
    part_bytes: int


class Transfers(Struct, tag=True):
    """Work for the tiers of the prefix cache. Each outcome comes in a reply of its own."""

    transfers: list[Transfer]


class Change(Struct, tag=True):
    """The command to change the weights or the memory. The reply has `changed` and `limits`."""

    change: RunnerChange


Command = Start | Join | Load | Forward | Sample | Save | Transfers | Change


class Reply(Struct, omit_defaults=True):
    """A rank's answer to a command, with only the fields that the command sets."""

    command_id: int = 0
    port: int = 0
    limits: Limits | None = None
    on_gpu: bool = False
    result: StepResult | None = None
    outcome: Outcome | None = None
    changed: ChangeOutcome | None = None
    error: str | None = None
    fatal: bool = False
    """The rank exits after this reply, which belongs to no command."""
    progress: bool = False
    """This too belongs to no command, and says only that a long one is getting on."""
