"""The recurrent states of a draft model."""

from itertools import accumulate

from octavo.core.step import StepPlan


class DraftStates:
    """Two slots for each sequence: the state after its verified tokens, and after its drafts.

    Each round starts from the first. So the accepted drafts are computed again, in the pass that
    the newest token needs anyway, and nothing is ever rolled back.
    """

    SLOTS_PER_SEQUENCE = 2

    def __init__(self, sequences: int) -> None:
        self.verified = [0] * sequences
        """By `seq_index`: how many tokens the state in the first slot has seen."""

    def add_slots(self, plan: StepPlan, drafted: bool) -> None:
        """Complete a plan whose tokens are either all verified or all `drafted`."""
        ends = accumulate(plan.counts)
        for index, start, count, end in zip(
            plan.seq_indices, plan.starts, plan.counts, ends, strict=True
        ):
            first = self.SLOTS_PER_SEQUENCE * index
            plan.state_sources.append(first + (start > self.verified[index]) if start else -1)
            plan.state_targets += end - 1, first + drafted
            if not drafted:
                self.verified[index] = start + count
