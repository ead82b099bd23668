"""Which tokens the grammars of a step's sequences allow."""

from collections.abc import Callable, Mapping

from octavo.core.step import Masks
from octavo.engine.grants import Step
from octavo.engine.sequence import Residence, Sequence


def masks_for(
    step: Step, running: Mapping[Sequence, Residence], commit_earlier: Callable[[], None]
) -> Masks:
    """Call it once the forward pass has started, which keeps the device busy meanwhile."""
    masks: Masks = {}
    row = 0
    for i, drafts in zip(step.plan.sampled, step.plan.drafts, strict=True):
        sequence, residence, _, drafted = step.grants[i]
        if sequence.constraint:
            if residence.unseen > 1:  # A mask depends on the token before it.
                commit_earlier()
            if running.get(sequence) is residence:
                masks.update(enumerate(sequence.constraint.masks(drafted), row))
        row += 1 + drafts
    return masks
