from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from octavo.executor.placement import order_ranks, plan_bundles


def test_sixteen_ranks_on_four_nodes_of_four():
    assert plan_bundles([0, 4, 4, 4, 4], shards=16, stages=1) == [1] * 16
    assert plan_bundles([0, 4, 4, 4, 4], shards=4, stages=4) == [4] * 4
    reserved = list("abcd" * 4)
    for shards in 4, 8, 16:
        nodes = "".join(reserved[index] for index in order_ranks(reserved, shards))
        assert nodes == "aaaabbbbccccdddd"


@given(st.lists(st.sampled_from("abcde"), min_size=1), st.integers(1, 5))
def test_as_many_stages_as_can_lie_within_a_node_do(reserved, shards):
    order = order_ranks(reserved, shards)
    assert sorted(order) == list(range(len(reserved)))
    stages = [order[i : i + shards] for i in range(0, len(order) - shards + 1, shards)]
    within = sum(len({reserved[index] for index in stage}) == 1 for stage in stages)
    assert within == sum(count // shards for count in Counter(reserved).values())
