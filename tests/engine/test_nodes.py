import numpy as np

from extender.engine.nodes import Column, NodeIndex


def test_a_column_keeps_its_values_and_covers_each_node_that_is_added():
    index = NodeIndex()
    column, unread = Column(index, np.int64), Column(index, np.int64)
    for number in range(1, 20):
        at = index.add(f"n{number}")
        column.values[at] = number
        assert column.values.tolist() == list(range(number + 1))
    assert unread.values.tolist() == [0] * 20
