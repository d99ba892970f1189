from pathlib import Path

import pytest

from mantlet.errors import InputError
from mantlet.output import new_file, new_folder, write_json


def fill(folder, files):
    with new_folder(folder) as scratch:
        for name, text in files.items():
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).write_text(text)


def contents(folder):
    files = (p for p in folder.rglob("*") if p.is_file() and p.name != ".mantlet")
    return {p.relative_to(folder).as_posix(): p.read_text() for p in files}


def test_a_file_replaces_our_own_but_not_the_users(tmp_path):
    write_json(tmp_path / "ours.json", {"run": 1})
    write_json(tmp_path / "ours.json", {"run": 2})
    assert '"run": 2' in (tmp_path / "ours.json").read_text()
    (tmp_path / "theirs.json").write_text("{}")
    with pytest.raises(InputError, match="did not write"):
        write_json(tmp_path / "theirs.json", {})
    assert (tmp_path / "theirs.json").read_text() == "{}"


def test_an_interrupted_file_leaves_the_earlier_one(tmp_path):
    write_json(tmp_path / "a.json", {"run": 1})
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt), new_file(tmp_path / "a.json") as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert contents(tmp_path) == before


def test_a_folder_drops_our_stale_files_and_keeps_the_users(tmp_path):
    fill(tmp_path / "out", {"a.c": "1", "sub/stale.c": "1"})
    (tmp_path / "out/notes.txt").write_text("mine")
    fill(tmp_path / "out", {"a.c": "2"})
    assert contents(tmp_path / "out") == {"a.c": "2", "notes.txt": "mine"}
    with pytest.raises(InputError, match=r"notes\.txt exists"):
        fill(tmp_path / "out", {"notes.txt": "ours"})


def test_an_edited_file_is_not_lost(tmp_path):
    fill(tmp_path / "out", {"a.c": "1"})
    (tmp_path / "out/a.c").write_text("edited")
    with pytest.raises(InputError, match="was changed"):
        fill(tmp_path / "out", {"a.c": "2"})


def test_a_stage_may_run_again_inside_a_result(tmp_path):
    with new_folder(tmp_path / "out") as scratch:
        fill(scratch / "firmware", {"a.c": "1"})
    fill(tmp_path / "out/firmware", {"a.c": "2"})
    fill(tmp_path / "out", {"b.c": "3"})
    assert contents(tmp_path / "out") == {"b.c": "3"}


def test_the_working_folder_can_be_the_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill(Path(), {"a.c": "1"})
    fill(Path(), {"a.c": "2"})
    assert contents(Path()) == {"a.c": "2"}


@pytest.mark.parametrize("user_files", [{}, {"notes.txt": "mine"}])
@pytest.mark.parametrize("failing_rename", [0, 1])
def test_an_interrupted_swap_is_undone(tmp_path, monkeypatch, user_files, failing_rename):
    fill(tmp_path / "out", {"a.c": "1"})
    for name, text in user_files.items():
        (tmp_path / "out" / name).write_text(text)
    rename, calls = Path.rename, iter(range(100))

    def interrupted(source, target):
        if next(calls) == failing_rename:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fill(tmp_path / "out", {"a.c": "2"})
    assert contents(tmp_path / "out") == {"a.c": "1", **user_files}
