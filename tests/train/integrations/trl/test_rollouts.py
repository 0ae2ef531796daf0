from routelake.train.integrations.trl.rollouts import Rollouts


def test_a_group_that_two_processes_share_has_one_name():
    turns = [turn for first in (0, 3) for turn in Rollouts("b", first, 2, False, [{}] * 3).begin_turn([[1, 2]] * 3)]
    assert [turn.key for turn in turns] == ["b-0#0", "b-0#1", "b-1#0", "b-1#1", "b-2#0", "b-2#1"]
    assert [turn.group for turn in turns] == ["b-0", "b-0", "b-1", "b-1", "b-2", "b-2"]


def test_of_two_equal_rollouts_the_one_that_went_on_gets_the_later_turn():
    rollouts = Rollouts("b", 0, 3, True, [{}] * 3)
    rollouts.begin_turn([[1, 2]] * 3)
    rollouts.end_turn([[3], [4], [4]])
    [turn] = rollouts.begin_turn([[1, 2, 4, 9]])
    assert (turn.key, turn.parent, turn.episode, turn.start) == ("b-0#1/1", "b-0#1", "b-0#1", 2)
    rollouts.end_turn([[5, 6]])
    assert rollouts.keys([[1, 2, 3], [1, 2, 4], [1, 2, 4, 9, 5]]) == ["b-0#0", "b-0#2", "b-0#1/1"]
