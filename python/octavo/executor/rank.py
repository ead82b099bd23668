"""What each of the driver's orders means to a rank."""

from collections.abc import Callable
from pathlib import Path

from octavo import ops
from octavo.executor import wire
from octavo.executor.rendezvous import Meeting
from octavo.executor.wire import Reply
from octavo.runner.device import resolve_device
from octavo.runner.model_shard import save_share
from octavo.runner.runner import Runner


class Rank:
    _runner: Runner

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._repeats = wire.admission_repeats()

    def obey(self, order: wire.Order) -> Callable[[], Reply] | None:
        """Calling the result waits for the reply."""
        match order:
            case wire.Forward(plan, admissions):
                plan.admissions = [self._repeats.restore(*each) for each in admissions]
                self._runner.forward(plan)
                return None
            case wire.Sample(masks):
                collect = self._runner.sample(masks)
                return lambda: Reply(result=collect())
            case wire.Start(options, seats):
                seat, self._options = seats[self._rank], options
                self._device = resolve_device(seat.device, seat.device_offset)
                self._meeting = Meeting(options.parallel, seats, self._rank)
                reply = Reply(port=self._meeting.port)
            case wire.Join(port):
                self._place, reply = self._meeting.join(port, self._device), Reply()
            case wire.Load():
                self._runner = Runner(self._options, self._device, self._place)
                reply = Reply(limits=self._runner.limits, on_gpu=ops.is_gpu(self._device))
            case wire.Save(folder, part_bytes):
                try:
                    save_share(self._options, self._place, self._device, Path(folder), part_bytes)
                    reply = Reply()
                except (OSError, ValueError) as error:
                    reply = Reply(error=str(error))
        return lambda: reply
