from benchmarks.many_tools import measure


def test_each_way_does_the_task_and_search_and_code_send_less():
    neither, search, code, both = (
        measure(searches, codes, 10, records=20, size=40)
        for codes in (False, True)
        for searches in (False, True)
    )
    assert [way.model_calls for way in (neither, search, code, both)] == [5, 6, 2, 3]
    assert both.tokens < min(search.tokens, code.tokens) <= max(search.tokens, code.tokens) < neither.tokens
