import pytest

from treadle.testing import ScriptedModel


def test_a_reply_may_be_a_dict_or_an_exception_class():
    model = ScriptedModel(
        [{"content": "", "tool_calls": [{"name": "f", "args": {"a": 1}, "id": "c"}]}, KeyError]
    )
    assert model.invoke("hi").tool_calls[0].args == {"a": 1}
    with pytest.raises(KeyError) as caught:
        model.invoke("hi")
    assert caught.value.args == ()
