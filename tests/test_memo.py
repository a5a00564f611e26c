from rowcall.memo import Memo


def test_a_full_memo_forgets_only_for_a_new_key():
    memo = Memo(2)
    assert [memo.first(key, value) for value, key in enumerate("abacb")] == [0, 1, 0, 3, 4]
