import codecs
import os
from pathlib import Path

import pytest

from tests.long_tasks.test_thread_files import edit, read, tasks, write
from tests.support.agents import THREAD, calling, member, results, scripted
from treadle import Command, ConfigError, Workspace
from treadle.testing import assert_replays, export_thread

YES = Command(resume=True)


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "a.txt").write_text("one\ntwo\n")
    return root


def paused(root, *calls, **options):
    agent, _ = scripted([calling(*calls), "Done."], middleware=[Workspace(root)], **options)
    (question,) = agent.invoke({"messages": "Go"}, THREAD)["__interrupt__"]
    return agent, question.value


def unasked(root, *calls):
    agent, _ = scripted([calling(*calls), "Done."], middleware=[Workspace(root, needs_approval=False)])
    return results(agent.invoke({"messages": "Go"}, THREAD))


def test_each_change_waits_for_approval_of_its_diff(root, drive):
    calls = edit("a.txt", "two", "2"), edit("a.txt", "2", "II"), write("new/b", "b"), read("a.txt")
    agent, question = paused(root, *calls)
    assert question["diff"] == "--- a/a.txt\n+++ b/a.txt\n@@ -1,2 +1,2 @@\n one\n-two\n+2"
    assert question["args"] == calls[0][1] and (root / "a.txt").read_text() == "one\ntwo\n"
    assert drive(agent).invoke(YES, THREAD)["__interrupt__"][0].value["diff"].endswith("-2\n+II")
    assert drive(agent).invoke(YES, THREAD)["__interrupt__"][0].value["diff"].startswith("--- /dev/null")
    assert results(drive(agent).invoke(Command(resume=False), THREAD))[-1].text == "one\nII"
    assert os.listdir(root) == ["a.txt"]


@pytest.mark.parametrize("call", [edit("a.txt", "two", "2"), write("a.txt", "mine\none\n2\n")])
def test_an_approval_lapses_when_the_file_changes(root, saver, call):
    agent, _ = paused(root, call, checkpointer=saver)
    (root / "a.txt").write_text("mine\none\ntwo\n")
    (again,) = agent.invoke(YES, THREAD)["__interrupt__"]
    assert "has changed" in again.value["reason"] and " mine\n" in again.value["diff"]
    assert (root / "a.txt").read_text() == "mine\none\ntwo\n"
    saver.thread_cache.forget("t")
    assert results(agent.invoke(YES, THREAD))[0].status == "success"
    assert (root / "a.txt").read_text() == "mine\none\n2\n" and os.listdir(root) == ["a.txt"]
    (root / "a.txt").write_text("later")
    assert_replays(agent, export_thread(saver, "t"))
    assert (root / "a.txt").read_text() == "later"


def test_a_lapsed_approval_is_declined_by_a_new_message(root):
    agent, _ = paused(root, write("b", "model's"))
    (root / "b").write_text("mine")
    assert "-mine" in agent.invoke(YES, THREAD)["__interrupt__"][0].value["diff"]
    assert "declined and did not run" in results(agent.invoke({"messages": "No"}, THREAD))[0].text
    assert (root / "b").read_text() == "mine"


def test_edited_arguments_run_on_the_same_file_and_ask_again_for_another(root):
    agent, _ = paused(root, write("a.txt", "model's"))
    agent.invoke(Command(resume={"type": "edit", "args": write("a.txt", "mine")[1]}), THREAD)
    assert (root / "a.txt").read_text() == "mine"
    agent, _ = paused(root, write("b", "model's"))
    again = agent.invoke(Command(resume={"type": "edit", "args": write("a.txt", "again")[1]}), THREAD)
    assert "-mine" in again["__interrupt__"][0].value["diff"]
    agent.invoke(YES, THREAD)
    assert (root / "a.txt").read_text() == "again" and not (root / "b").exists()


def test_nothing_outside_hidden_or_unfit_is_touched_or_asked_about(root, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("outside")
    for name, target in {"dir": outside, "file": outside / "file", "dangling": outside / "new"}.items():
        (root / name).symlink_to(target)
    (root / "image").write_bytes(bytes(100))
    paths = ["../outside/file", str(outside / "file"), "dir/file", "dir/new", "file", "dangling"]
    paths += [".git/config", "my.env", ".results/a", "a.txt/b", ".", "image", "a\nb"]
    calls = [*(write(path, "x") for path in paths), read("file"), edit("a.txt", "o", "0")]
    agent, _ = scripted([calling(*calls), "Done."], middleware=[Workspace(root)])
    assert [each.status for each in results(agent.invoke({"messages": "Go"}, THREAD))] == ["error"] * len(
        calls
    )
    assert os.listdir(outside) == ["file"] and (outside / "file").read_text() == "outside"


def test_a_projects_settings_can_be_used_and_no_other_dot_file(root):
    usual = [".gitignore", ".github/workflows/ci.yml", "web/.eslintrc.json", ".pre-commit-config.yaml"]
    secret = [".env", ".env.local", ".envrc", ".npmrc", ".git/config", ".git/.gitignore", ".github/.env"]
    for name in secret:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("key")
    (root / ".dockerignore").symlink_to(root / ".npmrc")
    assert {each.status for each in unasked(root, *(write(name, "key") for name in usual))} == {"success"}
    refused = unasked(root, *(read(name) for name in [*secret, ".dockerignore"]))
    assert all("is hidden" in each.text for each in refused)
    (found,) = unasked(root, ("search_files", {"text": "key"}))
    assert {line.partition(":")[0] for line in found.text.splitlines()} == set(usual)


def test_a_link_that_appears_during_the_pause_is_not_followed(root, tmp_path):
    agent, _ = paused(root, write("b", "x"))
    (root / "b").symlink_to(tmp_path / "outside")
    assert "outside" in results(agent.invoke(YES, THREAD))[0].text
    assert not (tmp_path / "outside").exists()


def test_a_hard_link_is_not_written_through_and_permissions_stay(root, tmp_path):
    (tmp_path / "outside").hardlink_to(root / "a.txt")
    (root / "a.txt").chmod(0o750)
    unasked(root, write("a.txt", "x"))
    assert (tmp_path / "outside").read_text() == "one\ntwo\n"
    assert (root / "a.txt").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (b"", "cp1252"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_a_file_keeps_its_encoding_and_line_ends(root, mark, encoding, end):
    def saved(text):
        return mark + text.replace("\n", end).encode(encoding)

    for name in "ab":
        (root / name).write_bytes(saved("café\ntea\n£2\n"))
    unasked(root, edit("a", "tea\n£2", "thé\n€3\nmore"), write("b", "naïve\nnew\n"))
    assert (root / "a").read_bytes() == saved("café\nthé\n€3\nmore\n")
    assert (root / "b").read_bytes() == saved("naïve\nnew\n")


def test_a_letter_that_the_encoding_lacks_is_refused(root):
    (root / "b").write_bytes(b"caf\xe9")
    assert "cp1252, which has no '茶'" in unasked(root, edit("b", "caf", "茶"))[0].text
    assert (root / "b").read_bytes() == b"caf\xe9"


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(root, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in unasked(root, write("a.txt", "new"))[0].text
    assert os.listdir(root) == ["a.txt"] and (root / "a.txt").read_text() == "one\ntwo\n"


@pytest.mark.parametrize("asks", [False, True])
@pytest.mark.parametrize("is_renamed", [False, True])
def test_an_edit_that_is_cut_off_is_made_once(root, monkeypatch, asks, is_renamed):
    def dying(draft, target, replace=Path.replace):
        if is_renamed:
            replace(draft, target)
        raise KeyboardInterrupt

    replies = [calling(edit("a.txt", "two", "two and a half")), "Done."]
    agent, _ = scripted(replies, middleware=[Workspace(root, needs_approval=asks)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        agent.invoke({"messages": "Go"}, THREAD)
        agent.invoke(YES, THREAD)
    state = agent.invoke(None, THREAD)
    if asks:
        assert "cut off" in state["__interrupt__"][0].value["reason"]
        state = agent.invoke(YES, THREAD)
    assert results(state)[0].text == "Edited a.txt."
    assert (root / "a.txt").read_text() == "one\ntwo and a half\n" and os.listdir(root) == ["a.txt"]


@pytest.mark.parametrize("asks", [False, True])
def test_subagents_in_parallel_lose_no_edit(root, drive, asks):
    workspace = Workspace(root, needs_approval=asks)
    edits = {name: [edit("a.txt", "two", f"{name}{n} two") for n in range(2)] for name in "abcd"}
    workers = [member(name, [calling(*own), "Done."], middleware=[workspace]) for name, own in edits.items()]
    lead, _ = scripted([tasks(*edits), "Done."], workers)
    state = drive(lead).invoke({"messages": "Go"}, THREAD)
    while questions := state.get("__interrupt__"):
        state = drive(lead).invoke(Command(resume={each.id: True for each in questions}), THREAD)
    assert sorted((root / "a.txt").read_text().split()[1:-1]) == [f"{a}{n}" for a in "abcd" for n in range(2)]


def test_a_rule_says_which_paths_ask_and_deleting_asks_too(root):
    workspace = Workspace(root, needs_approval=lambda path: path == "a.txt")
    calls = write("notes", "x"), ("delete_file", {"path": "./b/../a.txt"})
    agent, _ = scripted([calling(*calls), "Done."], middleware=[workspace])
    assert agent.invoke({"messages": "Go"}, THREAD)["__interrupt__"][0].value["diff"].endswith("-one\n-two")
    agent.invoke(YES, THREAD)
    assert os.listdir(root) == ["notes"]


def test_a_missing_folder_is_refused_at_once(tmp_path):
    with pytest.raises(ConfigError, match="There is no folder"):
        Workspace(tmp_path / "nowhere")
