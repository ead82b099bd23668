"""Which tokens the grammars of a step's sequences allow."""

from collections.abc import Callable
from concurrent.futures import wait
from itertools import accumulate

from octavo.core.step import Masks
from octavo.engine.batch import ScheduledBatch
from octavo.engine.scheduler import Scheduler

PATIENCE_SECONDS = 0.25


def masks_for(
    step: ScheduledBatch, scheduler: Scheduler, commit_earlier: Callable[[], None]
) -> Masks:
    """The masks of a step. Call it once the forward pass has started, to keep the device busy.

    A sequence whose masks are late is preempted, so what it samples without them is dropped.
    """
    plan = step.plan
    first_rows = accumulate((1 + drafts for drafts in plan.drafts), initial=0)
    rows = [(row, step.seqs[i]) for row, i in zip(first_rows, plan.sampled, strict=False)]
    if any(scheduled.sequence.constraint and scheduled.state.pending > 1 for _, scheduled in rows):
        commit_earlier()  # A mask depends on the token before it.
    building = {
        sequence.constraint.masks(drafts): (sequence, row, 1 + len(drafts))
        for row, (sequence, state, _, drafts) in rows
        if sequence.constraint and scheduler.running.get(sequence) is state
    }
    masks: Masks = {}
    built = wait(building, PATIENCE_SECONDS).done if building else set()
    for future, (sequence, row, count) in reversed(building.items()):
        if future in built:
            masks.update(enumerate(future.result()[:count], row))
        else:
            scheduler.preempt(sequence)
    return masks
