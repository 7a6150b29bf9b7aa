"""A kill or a full disk at any step of writing. stress/faults.py does the same with real kills and a real disk."""

import errno
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import nncov
from nncov.api import demo as demonstration
from nncov.io.files import atomic_file, atomic_folder, write_text
from nncov.training import loop
from tests.support.writers import BY_FILE, WRITERS, harmed, leftovers, make_inputs, outputs

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs locks and limits that Windows lacks")


@pytest.fixture(scope="module")
def data(demo, tmp_path_factory):
    return make_inputs(demo, tmp_path_factory.mktemp("data"))


@contextmanager
def snapshots(folder, into):
    """Copies of `folder` as a kill would leave it, after each step that changes a file's name or opens it to write."""
    taken = []

    def watched(step):
        def method(path, *args, **kwargs):
            result = step(path, *args, **kwargs)
            if step.__name__ != "open" or "w" in (args[0] if args else kwargs.get("mode", "r")):
                taken.append(shutil.copytree(folder, into / str(len(taken))))
            return result

        return method

    with pytest.MonkeyPatch.context() as patch:
        for name in ("open", "replace", "rename", "unlink", "rmdir", "chmod"):
            patch.setattr(Path, name, watched(getattr(Path, name)))
        yield taken


@posix
@pytest.mark.parametrize("name", WRITERS)
def test_a_kill_at_any_step_harms_nothing(name, data, cli, tmp_path, tmp_path_factory, monkeypatch):
    writer = WRITERS[name]
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    assert writer.earlier is None or cli(*writer.words(data, earlier=True))[0] == 0
    earlier = outputs(tmp_path)
    with snapshots(tmp_path, tmp_path_factory.mktemp("killed")) as taken:
        assert cli(*writer.words(data))[0] == 0
    later = outputs(tmp_path)
    assert all(later[key] != earlier.get(key) for key in later) and len(taken) > 1 and not leftovers(tmp_path)
    assert [harmed(outputs(folder), earlier, later) for folder in taken] == [[]] * len(taken)
    unfinished = [folder for folder in taken if outputs(folder) != later and leftovers(folder)]
    monkeypatch.chdir(unfinished[-1])
    assert cli(*writer.words(data))[0] == 0
    assert outputs(unfinished[-1]) == later and not leftovers(unfinished[-1])


@posix
@pytest.mark.parametrize("name", [*WRITERS, *BY_FILE])
def test_a_full_disk_is_named_and_changes_nothing(name, data, cli, tmp_path):
    import resource

    writer, usual = (WRITERS | BY_FILE)[name], resource.getrlimit(resource.RLIMIT_FSIZE)
    assert writer.earlier is None or cli(*writer.words(data, earlier=True))[0] == 0
    earlier = outputs(tmp_path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, usual[1]))
    try:
        code, _, said = cli(*writer.words(data))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert code == 1 and said.startswith("Error: Cannot write") and ".partial" not in said
    assert outputs(tmp_path) == earlier and not leftovers(tmp_path)


@pytest.mark.parametrize("stage", ["train", "fuzz"])
def test_an_interrupted_demo_keeps_the_last_one(stage, demo, tmp_path, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    folder = shutil.copytree(demo, tmp_path / "demo")
    earlier = outputs(folder)
    monkeypatch.setattr(demonstration, "EPOCHS", 1)
    monkeypatch.setattr(demonstration, stage, interrupted)
    with pytest.raises(KeyboardInterrupt):
        nncov.demo(folder)
    found = outputs(folder)
    assert found.keys() == earlier.keys() and found["findings"] == earlier["findings"]


@posix
def test_scratch_is_kept_while_its_writer_lives_and_removed_after(tmp_path):
    script = "import sys, nncov.io.files as f\nwith f.atomic_file(sys.argv[1]) as p: print(p, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "a[1]"], **pipes) as process:
        scratch = Path(process.stdout.readline().strip())
        write_text(tmp_path / "a[1]", "first")
        assert scratch.is_file()
        process.kill()
    write_text(tmp_path / "a[1]", "second")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a[1]", "second")]


def test_a_link_that_looks_like_scratch_is_not_followed(tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "file").touch()
    (tmp_path / ".a.01234567.partial").symlink_to(tmp_path / "kept")
    write_text(tmp_path / "a", "text")
    assert [file.name for file in (tmp_path / "kept").iterdir()] == ["file"]


def test_the_longest_name_can_be_written(tmp_path):
    write_text(path := tmp_path / ("語" * 85), "text")
    assert path.read_text() == "text"


def test_an_error_inside_a_new_folder_names_the_place_that_the_user_gave(tmp_path):
    with (
        pytest.raises(nncov.NncovError) as caught,
        atomic_folder(tmp_path / "out") as scratch,
        atomic_file(scratch / "a"),
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert f"{tmp_path / 'out' / 'a'}: no space" in str(caught.value) and not list(tmp_path.iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_standard_output_on_a_full_disk(data):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "nncov", "report", data / "0.nncov", "--markdown", "-"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "standard output: no space" in done.stderr
