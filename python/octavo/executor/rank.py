"""What a rank does for each of the driver's commands."""

from collections.abc import Callable
from pathlib import Path

from octavo import ops
from octavo.core.transfers import OnOutcome
from octavo.executor import wire
from octavo.executor.rendezvous import Rendezvous
from octavo.executor.wire import Reply
from octavo.runner.device import resolve_device
from octavo.runner.model_shard import save_shard
from octavo.runner.runner import Runner


class Rank:
    """One rank's runner and connections, which the driver's commands set up and use."""

    _runner: Runner

    def __init__(self, rank: int, on_outcome: OnOutcome) -> None:
        self._rank = rank
        self._on_outcome = on_outcome
        self._repeats = wire.admission_repeats()

    def execute(self, command: wire.Command) -> Callable[[], Reply] | None:
        """Start a command. Returns a function that waits for its reply, if it has one."""
        match command:
            case wire.Forward(plan, admissions):
                plan.admissions = [self._repeats.restore(*each) for each in admissions]
                self._runner.forward(plan)
                return None
            case wire.Sample(masks):
                collect = self._runner.sample(masks)
                return lambda: Reply(result=collect())
            case wire.Transfers(transfers):
                self._runner.transfer(transfers, self._on_outcome)
                return None
            case wire.Start(options, placements):
                placement, self._options = placements[self._rank], options
                self._device = resolve_device(placement.device, placement.device_offset)
                self._rendezvous = Rendezvous(options.parallel, placements, self._rank)
                reply = Reply(port=self._rendezvous.port)
            case wire.Join(port):
                self._parallel, reply = self._rendezvous.join(port, self._device), Reply()
            case wire.Load():
                self._runner = Runner(self._options, self._device, self._parallel)
                reply = Reply(limits=self._runner.limits, on_gpu=ops.is_gpu(self._device))
            case wire.Change(change):
                reply = Reply(changed=self._runner.change(change), limits=self._runner.limits)
            case wire.Save(folder, part_bytes):
                try:
                    save_shard(
                        self._options, self._parallel, self._device, Path(folder), part_bytes
                    )
                    reply = Reply()
                except (OSError, ValueError) as error:
                    reply = Reply(error=str(error))
        return lambda: reply
