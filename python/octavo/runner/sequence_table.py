"""What the runner remembers of each running sequence, so that a plan need only say what changed."""

import numpy as np
import torch

from octavo.core.step import Admission, Limits, StepPlan
from octavo.ops.runtime.memory import lazy_zeros
from octavo.runner.device import upload


class SequenceTable:
    """The admission, tokens and page tables of each running sequence, by `seq_index`."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        count, groups = limits.max_sequences, len(limits.groups)
        columns = limits.pages_for(max(limits.max_length, limits.max_source_length))
        self.admissions: dict[int, Admission] = {}
        self.shared = np.zeros(count, np.int32)
        self.source_lengths = np.zeros(count, np.int32)
        self.page_tables = np.zeros((groups, count, columns), np.int32)
        ids = lazy_zeros((count * limits.max_length + 1,), torch.int32, device)
        self.tokens = ids[:-1].view(count, -1)
        """Token ids, on the device so that a sampled one reaches the next step without the host."""
        self.next_tokens = ids[1:].view(count, -1)
        """The same memory, such that each position has the token after it."""

    def update(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self.admissions[admission.seq_index] = admission
            self.shared[admission.seq_index] = admission.shared
            self.source_lengths[admission.seq_index] = admission.source_length
            tokens = upload(admission.tokens, self.tokens.device)
            self.tokens[admission.seq_index, : len(tokens)] = tokens
        if plan.new_tokens:
            rows, positions, ids = upload(
                np.reshape(plan.new_tokens, (-1, 3)).T, self.tokens.device
            )
            self.tokens[rows, positions] = ids
        if plan.new_pages:
            group, seq_index, column, page = np.reshape(plan.new_pages, (-1, 4)).T
            self.page_tables[group, seq_index, column] = page
