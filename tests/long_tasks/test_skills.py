import pytest

from tests.long_tasks.test_plan import fill
from tests.support.agents import THREAD, calling, results, scripted, texts
from treadle import ConfigError, Skills

SKILL = """\
---
name: tea-making
description: >
  Brews thé.
  Use it for tea.
metadata:
  version: 1.0
---

# Steps

Boil water.
---
See references/times.md.
"""


def saved(root, data=SKILL, name="tea-making"):
    (root / name / "references").mkdir(parents=True)
    (root / name / "SKILL.md").write_bytes(data if isinstance(data, bytes) else data.encode())
    (root / name / "references" / "times.md").write_text("Three minutes.")
    return root


def read(path="", name="tea-making"):
    return "read_skill", {"name": name, "path": path}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_only_the_description_is_in_the_prompt_and_the_rest_loads_on_demand(tmp_path, encoding, end):
    skills = Skills(saved(tmp_path, SKILL.replace("\n", end).encode(encoding)))
    agent, model = scripted([calling(read(), read("references\\times.md")), "Done."], middleware=[skills])
    state = agent.invoke({"messages": "Tea"}, THREAD)
    assert model.requests[0].system_prompt.endswith("\n- tea-making: Brews thé. Use it for tea.")
    assert model.requests[1].system_prompt == model.requests[0].system_prompt
    body, times = texts(results(state))
    assert "says:\n# Steps\n\nBoil water.\n---\nSee references/times.md.\n\n" in body
    assert body.endswith("\nreferences/") and times == "Three minutes."


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("# Tea", "front matter"),
        ("", "front matter"),
        ("---\nname: tea\ndescription: Tea", "front matter"),
        ("---\nname: tea\n---", "no description"),
        ("---\n- tea\n---", "no name"),
        ("---\nname: Tea\ndescription: Tea\n---", "lower-case"),
        ("---\nname: t--ea\ndescription: Tea\n---", "single hyphens"),
        ("---\nname: coffee\ndescription: Tea\n---", "that of its folder"),
        ("---\nname: tea\ndescription: [Tea]\n---", "must be text"),
        ("---\nname: tea\ndescription: Use when: tea\n---", "not YAML, on line 3"),
        (f"---\nname: tea\ndescription: {'x' * 1025}\n---", "over 1024"),
        ("---\nname: tea\ndescription:\xa0Tea\nlicense: MIT\n---", "on line 3: it has the invisible"),
        (bytes(100), "not UTF-8"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_skill_is_named_with_its_cause(tmp_path, data, cause):
    with pytest.raises(ConfigError, match=f"tea.SKILL.md is not a valid skill.*{cause}"):
        Skills(saved(saved(tmp_path), data, "tea"))


def test_nothing_outside_a_skill_can_be_read(tmp_path):
    (saved(tmp_path) / "other.txt").write_text("Outside.")
    (tmp_path / "tea-making" / "link").symlink_to(tmp_path / "other.txt")
    calls = read("../other.txt"), read("link"), read("nothing"), read(name="tea")
    agent, _ = scripted([calling(*calls), "Done."], middleware=[Skills(tmp_path)])
    assert [each.status for each in results(agent.invoke({"messages": "Go"}, THREAD))] == ["error"] * 4


def test_a_folder_may_be_empty_or_one_skill_but_not_missing(tmp_path):
    assert not Skills(tmp_path).tools
    assert "tea-making" in Skills(saved(tmp_path) / "tea-making").instructions
    with pytest.raises(ConfigError, match="There is no folder"):
        Skills(tmp_path / "nowhere")


def test_the_model_is_reminded_of_a_skill_that_has_left_its_window(tmp_path):
    replies = [calling(read()), *(calling("fill") for _ in range(8)), "Done."]
    agent, model = scripted(replies, [fill], middleware=[Skills(saved(tmp_path))], max_context_tokens=1200)
    agent.invoke({"messages": "Tea"}, THREAD)
    assert "these skills: tea-making" in model.requests[-1][1].text
