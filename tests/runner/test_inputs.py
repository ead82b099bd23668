import random

import pytest
import torch

from octavo.core.cache_spec import FullCache, WindowCache
from octavo.core.step import Limits, StepPlan
from octavo.layers.base import Extent
from octavo.runner.inputs import InputBuffers
from octavo.runner.sequence_table import SequenceTable

CPU = torch.device("cpu")
SIZES = {"max_length": 40, "max_sequences": 5, "max_step_tokens": 64, "pages": 99, "page_size": 16}
LIMITS = Limits(vocab_size=1000, groups=(FullCache(), WindowCache(8)), **SIZES)


def test_each_token_finds_its_id_position_and_place_in_the_cache():
    rng, table = random.Random(0), SequenceTable(LIMITS, CPU)
    inputs = InputBuffers(LIMITS, table, CPU)
    batch = inputs.batch(Extent(64, 64, 40))
    for _ in range(50):
        table.tokens.random_(1000)
        table.page_tables[:] = torch.randint(99, table.page_tables.shape)
        table.shared[:] = rng.choices([0, 16], k=5)
        chosen = rng.sample(range(5), rng.randint(1, 5))
        starts, counts = (rng.choices(r, k=len(chosen)) for r in (range(29), range(1, 13)))
        inputs.fill(StepPlan(seq_indices=chosen, starts=starts, counts=counts), 64)

        for s, (seq_index, start, count) in enumerate(zip(chosen, starts, counts, strict=True)):
            assert batch.lengths[s] == start + count
            rows = range(*batch.query_starts[s : s + 2].tolist())
            for row, position in zip(rows, range(start, start + count), strict=True):
                assert batch.token_ids[row] == table.tokens[seq_index, position]
                assert batch.positions[row] == position
                for group, page in enumerate(table.page_tables[:, seq_index, position // 16]):
                    assert batch.page_tables[group][s, position // 16] == page
                    place = page * 16 + position % 16 if position >= table.shared[seq_index] else -1
                    assert batch.slot_mapping[group][row] == place
        assert (batch.slot_mapping[1][sum(counts) :] == -1).all()
        assert (batch.query_starts[len(chosen) :] == sum(counts)).all()
        assert not batch.lengths[len(chosen) :].any()


@pytest.mark.parametrize(
    "plan", [(5, 0, 1), (-1, 0, 1), (0, 40, 1), (0, -1, 1), (0, 0, 9)], ids=str
)
def test_a_plan_that_does_not_fit_is_refused(plan):
    seq_index, start, count = plan
    inputs = InputBuffers(LIMITS, SequenceTable(LIMITS, CPU), CPU)
    with pytest.raises(ValueError, match="the plan"):
        inputs.fill(StepPlan(seq_indices=[seq_index], starts=[start], counts=[count]), 8)
