import errno
import os
import shutil
from pathlib import Path

import pytest

from santi.sandbox import confinement, landlock
from santi.sandbox.policy import list_system_directories
from tests.sandbox.harness import PYTHON, SECRET, build_policy, create_files


async def test_denied_paths_are_inaccessible_and_siblings_are_usable(abi_runner, tmp_path):
    create_files(tmp_path, ".ssh/key", ".santi/estate", ".santi/soul/note", "src/main", "profile")
    policy = build_policy(
        writable=[tmp_path, tmp_path / ".santi/soul"],
        denied=[tmp_path / ".ssh", tmp_path / ".santi"],
    )
    await abi_runner.assert_denied(
        policy,
        "cat .ssh/key",
        "echo x > .santi/estate",
        "touch .ssh/authorized_keys",
        "rm .santi/estate",
        "mv .ssh src/",
        "ln -s ../.ssh/key src/link && cat src/link",
        f"cat /proc/self/root{tmp_path}/.ssh/key",
    )
    assert (await abi_runner.run(policy, "ln .ssh/key src/hard_link")).returncode != 0
    script = "echo x > profile; mkdir src/new; mv src/main .santi/soul/; cat .santi/soul/note; ls"
    assert await abi_runner.get_output(policy, f"set -e; {script}") == f"{SECRET}profile\nsrc\n"
    assert (tmp_path / ".santi/estate").read_text() == SECRET
    with abi_runner.sandbox.open_confinement(policy) as opened:
        assert opened.unmodifiable_directories == {tmp_path}


async def test_no_system_call_truncates_an_unwritable_file(abi_runner, tmp_path):
    create_files(tmp_path, "denied", "readable", "work/file")
    policy = build_policy(writable=[tmp_path / "work"], denied=[tmp_path / "denied"])
    calls = [
        "os.truncate({!r}, 0)",
        "os.open({!r}, os.O_RDONLY | os.O_TRUNC)",
        "os.open({!r}, os.O_ACCMODE | os.O_TRUNC)",
        "syscall(2, {!r}.encode(), os.O_TRUNC)",
        "syscall(437, -100, {!r}.encode(), os.O_TRUNC.to_bytes(24, 'little'), 24)",
    ]
    statements = [call.format(name) for call in calls for name in ("denied", "readable")]
    *errors, allowed = await abi_runner.list_errors(
        policy, *statements, "open('work/file', 'w').truncate(1)"
    )
    assert set(errors) <= {"EACCES", "EPERM", "ENOSYS"} and allowed == "ok"
    assert (tmp_path / "denied").read_text() == (tmp_path / "readable").read_text() == SECRET


async def test_missing_denied_path_stays_denied_after_its_creation(abi_runner, tmp_path):
    policy = build_policy(writable=[tmp_path], denied=[tmp_path / "config/cloud/key"])
    await abi_runner.assert_denied(policy, "mkdir config", "ln -s / config")
    async with abi_runner.start(policy, "cat config/cloud/key") as earlier:
        create_files(tmp_path, "config/cloud/key", "config/other")
        earlier.stdin.write(b"\n")
        assert await earlier.wait() == 1
    await abi_runner.assert_denied(policy, "cat config/cloud/key")
    assert await abi_runner.get_output(policy, "cat config/other") == SECRET


async def test_read_only_path_inside_a_writable_root(abi_runner, tmp_path):
    create_files(tmp_path, "venv/lib/module", "src/main")
    policy = build_policy(writable=[tmp_path, tmp_path / "venv/lib"], read_only=[tmp_path / "venv"])
    await abi_runner.assert_denied(
        policy, "echo x > venv/lib/module", "touch venv/lib/new", "mv venv old", "rm -r venv"
    )
    assert await abi_runner.get_output(policy, "touch src/new && cat venv/lib/module") == SECRET


async def test_denied_symlink_protects_its_target_and_each_link(runner, tmp_path):
    create_files(tmp_path, "dotfiles/ssh/key", "dotfiles/profile", "links/file", "moved/key")
    (tmp_path / "links/ssh").symlink_to("../dotfiles/ssh")
    (tmp_path / ".ssh").symlink_to(tmp_path / "links/ssh")
    (tmp_path / "loop").symlink_to("loop")
    policy = build_policy(writable=[tmp_path], denied=[tmp_path / ".ssh", tmp_path / "loop"])
    await runner.assert_denied(policy, "cat .ssh/key", "cat dotfiles/ssh/key", "rm links/ssh")
    assert await runner.get_output(policy, "cat moved/key dotfiles/profile") == SECRET * 2
    (tmp_path / "links/ssh").unlink()
    (tmp_path / "links/ssh").symlink_to("../moved")
    await runner.assert_denied(policy, "cat moved/key")


async def test_sibling_link_to_a_denied_file_gets_no_rule(runner, tmp_path):
    create_files(tmp_path, "key")
    (tmp_path / "symlink").symlink_to("key")
    (tmp_path / "hard_link").hardlink_to(tmp_path / "key")
    policy = build_policy(writable=[tmp_path], denied=[tmp_path / "key"])
    await runner.assert_denied(policy, "cat key", "cat symlink", "cat hard_link")


async def test_root_that_becomes_a_symlink_is_rejected(runner, tmp_path):
    create_files(tmp_path, "parent/work/file", "private/work/file")
    policy = build_policy(writable=[tmp_path / "parent/work"])
    await runner.get_output(policy, "touch parent/work/new")
    shutil.rmtree(tmp_path / "parent")
    (tmp_path / "parent").symlink_to("private")
    with pytest.raises(OSError, match="Remove the symlink") as raised:
        await runner.run(policy, "true")
    assert raised.value.errno == errno.ELOOP


async def test_ruleset_is_rebuilt_only_after_a_change(runner, tmp_path, monkeypatch):
    create_files(tmp_path, "home/key", "home/old", "work/file")
    policy = build_policy(
        readable=[*list_system_directories(), tmp_path / "home"],
        writable=[tmp_path / "work"],
        denied=[tmp_path / "home/key"],
    )
    built = []
    monkeypatch.setattr(
        confinement, "Ruleset", lambda *args: built.append(1) or landlock.Ruleset(*args)
    )
    await runner.get_output(policy, "cat home/old > work/new")
    create_files(tmp_path, "home/transient")
    (tmp_path / "home/transient").unlink()
    await runner.get_output(policy, "rm work/new")
    assert len(built) == 1
    shutil.rmtree(tmp_path / "work")
    create_files(tmp_path, "work/file")
    await runner.get_output(policy, "rm work/file")
    create_files(tmp_path, "home/new")
    await runner.get_output(policy, "cat home/new")
    (tmp_path / "home/old").rename(tmp_path / "home/key")
    await runner.assert_denied(policy, "cat home/key")
    (tmp_path / "home/key").unlink()
    await runner.get_output(policy, "cat home/new")
    (tmp_path / "home/key").symlink_to("new")
    await runner.assert_denied(policy, "cat home/new")


def test_cache_holds_a_bounded_number_of_descriptors(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(confinement, "MAX_CACHED_RULESETS", 2)
    descriptor_count = len(os.listdir("/proc/self/fd"))
    for index in range(10):
        with runner.sandbox.open_confinement(build_policy(writable=[tmp_path / str(index)])):
            pass
    assert len(os.listdir("/proc/self/fd")) <= descriptor_count + 2


def test_only_unused_rulesets_are_closed(runner, tmp_path):
    sandbox = runner.sandbox
    used, unused = (build_policy(writable=[tmp_path / name]) for name in ("used", "unused"))
    sandbox.close()
    initial_count = len(os.listdir("/proc/self/fd"))
    for policies in ([used, unused], [used], []):
        for policy in policies:
            with sandbox.open_confinement(policy):
                pass
        sandbox.close_unused_rulesets()
        assert len(os.listdir("/proc/self/fd")) == initial_count + len(policies)


async def test_system_directories_alone_expose_no_other_path(abi_runner, tmp_path):
    create_files(tmp_path, "own/file", "other/file")
    policy = build_policy(readable=list_system_directories(), writable=[tmp_path / "own"])
    await abi_runner.assert_denied(policy, "cat other/file", "ls other", "ls /")
    assert await abi_runner.get_output(policy, "cat own/file 2>/dev/null") == SECRET


async def test_development_tools_work(abi_runner, tmp_path):
    script = f"""set -e
    git init -q origin; cd origin; git -c user.name=a -c user.email=a@b commit -qm a --allow-empty
    git clone -q . ../clone; cat <(head -c1 /dev/urandom) >/dev/null
    {PYTHON} -S -c 'import os; os.openpty()'"""
    policy = build_policy(writable=[tmp_path])
    await abi_runner.get_output(policy, script, variables={"HOME": str(tmp_path)})
    assert (tmp_path / "clone/.git").is_dir()


def test_policy_is_hashable_and_rejects_relative_paths():
    assert len({build_policy(denied=["/a", "/b"]), build_policy(denied=["/b", "/a/"])}) == 1
    for path in ("relative", "/a/../b", "//a"):
        with pytest.raises(ValueError, match="denied_paths"):
            build_policy(denied=[Path(path)])
