import numpy as np

from service.policies.ensemble.voting import best_ranked, mean_ranks, most_voted


def test_the_most_voted_actions():
    assert most_voted([2, 0, 2, 1, 3]) == [2]
    assert most_voted([3, 1, 3, 0, 1]) == [1, 3]
    assert most_voted([4, 3, 2, 1, 0]) == [0, 1, 2, 3, 4]


def test_a_rank_counts_the_actions_valued_strictly_higher():
    values = np.array([[3.0, 2.0, 1.0], [1.0, 1.0, 5.0]])
    # The first critic ranks 0, 1, 2 and the second 1, 1, 0.
    assert mean_ranks(values).tolist() == [0.5, 1.0, 1.0]


def test_ranks_keep_one_loud_critic_from_deciding():
    values = np.array([[1.0, 2.0], [1.0, 2.0], [1000.0, 0.0]])
    assert best_ranked([0, 1], mean_ranks(values), prior=np.array([0.0, -1.0])) == 1


def test_equal_ranks_go_to_the_earliest_finish():
    assert best_ranked([0, 2], [0.5, 0.5], prior=np.array([-2.0, 0.0, -1.0])) == 2
