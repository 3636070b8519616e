"""Install each package outside the checkout, and run a shell call and a job: check.py WHEEL DEB.

It installs and purges the .deb, so it needs root, on a machine that has no santi of its own.
"""

import json
import os
import pwd
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parent.parent
HOME = Path("/home/santi")
UNIT = Path("/lib/systemd/system/santi.service")
PREFIX = Path("/usr/lib/santi")
SYSTEM_CA_FILE = "/etc/ssl/certs/ca-certificates.crt"
VARIABLES = {"PATH": "/usr/bin:/bin", "SANTI_LISTEN_PORT": "0", "SANTI_PROVIDER": "offline"}
JOB = "for _ in {1..600}; do [ -e go ] && echo job-ran && exit; sleep 0.1; done; exit 1"


def main(wheel: Path, deb: Path) -> None:
    if os.geteuid() != 0:
        sys.exit("Installing the .deb needs root. Use a container or a spare machine.")
    if HOME.exists() or UNIT.exists() or any(entry.pw_name == "santi" for entry in pwd.getpwall()):
        sys.exit("This machine has a santi user, home or unit, which the check would remove.")
    check_pip(str(wheel))
    check_pip(f"git+{REPOSITORY.as_uri()}")
    check_deb(deb)


def check_pip(requirement: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        run_command(sys.executable, "-m", "venv", "--without-pip", directory / "venv")
        pip = (
            sys.executable,
            "-m",
            "pip",
            "--python",
            directory / "venv/bin/python",
            "install",
            "-q",
        )
        run_command(*pip, "--constraint", REPOSITORY / "constraints.txt", requirement)
        Installation(
            directory / "venv/bin", directory, {"SANTI_WITNESS_ROOT": scratch}
        ).check_shell_and_job()
    print(f"ok: {requirement}")


def check_deb(deb: Path) -> None:
    try:
        run_command("dpkg", "--install", deb)
        assert run_command("systemd-analyze", "verify", UNIT, stderr=subprocess.STDOUT) == ""
        unit = UNIT.read_text().splitlines()
        assert "KillMode=process" in unit
        assert Path("/etc/santi/santi.env").stat().st_mode & 0o007 == 0
        settings = [line.split("=", 2)[1:] for line in unit if line.startswith("Environment=")]
        installation = Installation(Path("/usr/bin"), HOME, dict(settings), user="santi")
        installation.check_shell_and_job()
        with installation.run_server():
            keyless = installation.start("santi", "strand", "list", "--api-key", "none")
            assert keyless.wait() == 1
        check_interpreter(installation)
        check_tls_roots(installation)
        check_configuration_errors(installation, unit)
        run_command("dpkg", "--install", deb)
        for removal in ("--remove", "--purge"):
            run_command("dpkg", removal, "santi")
            assert (HOME / ".santi/runtime/db").exists() and not PREFIX.exists()
    finally:
        subprocess.run(["dpkg", "--purge", "santi"], capture_output=True, check=False)
        subprocess.run(["userdel", "--force", "santi"], check=False)
        shutil.rmtree(HOME, ignore_errors=True)
    print(f"ok: {deb}")


def check_interpreter(installation: Installation) -> None:
    """Every extension module loads, from the package's libraries or the system's."""
    code = """
import importlib, pathlib, sys, zoneinfo
import mcp, santi_cli.acp.agent
for path in pathlib.Path(sys.prefix).glob("lib/python3*/lib-dynload/*.so"):
    importlib.import_module(path.name.partition(".")[0])
zoneinfo.ZoneInfo("Europe/Paris")
print(sys.base_prefix, *(word for word in open("/proc/self/maps").read().split() if ".so" in word))
"""
    base_prefix, *libraries = installation.run_python(code).split()
    assert base_prefix == str(PREFIX), base_prefix
    assert all(library.startswith(("/usr/lib", "/lib")) for library in libraries), libraries
    for component in ("python", "openssl"):
        assert any(Path("/usr/share/doc/santi/licenses", component).iterdir())


def check_tls_roots(installation: Installation) -> None:
    """With no variable set, the interpreter trusts exactly the system's authorities."""
    code = """
import json, os, ssl
roots = [each.hex() for each in ssl.create_default_context().get_ca_certs(binary_form=True)]
print(json.dumps([roots, os.path.realpath(ssl.get_default_verify_paths().capath)]))
"""
    roots, ca_directory = json.loads(installation.run_python(code))
    expected = ssl.create_default_context(cafile=SYSTEM_CA_FILE).get_ca_certs(binary_form=True)
    assert roots and set(roots) == {entry.hex() for entry in expected}
    assert ca_directory == "/etc/ssl/certs", ca_directory


def check_configuration_errors(installation: Installation, unit: list[str]) -> None:
    """Each ends the server with a status after which systemd does not restart it."""
    settings = dict(line.split("=", 1) for line in unit if "=" in line and line[0] != "#")
    invalid_file = HOME / "invalid.toml"
    invalid_file.write_text("not toml")
    invalid_file.chmod(0o644)
    for variables in (
        {"SANTI_PROVIDER": "openai"},
        {"SANTI_PROVIDER": "missing"},
        {"SANTI_LISTEN_PORT": "eighty"},
        {"SANTI_CONFIG": str(invalid_file)},
    ):
        broken = Installation(
            installation.programs, HOME, installation.variables | variables, user="santi"
        )
        status = broken.start("santi-api", "up").wait(timeout=60)
        assert str(status) in settings["RestartPreventExitStatus"].split(), (variables, status)
    # Any other error at start-up must reach the start limit.
    restart_seconds = int(settings["StartLimitBurst"]) * int(settings["RestartSec"])
    assert restart_seconds * 2 < int(settings["StartLimitIntervalSec"])


class Installation:
    def __init__(
        self, programs: Path, home: Path, variables: dict[str, str], user: str | None = None
    ) -> None:
        self.programs, self.home, self.user = programs, home, user
        self.variables = VARIABLES | {"HOME": str(home)} | variables
        self.client_variables: dict[str, str] = {}

    def check_shell_and_job(self) -> None:
        """The job is still running when the server is stopped, and ends under the next one."""
        with self.run_server():
            strand = self.run_santi("strand", "create")["strand"]["id"]
            self.run_santi(
                "strand", "send", strand, f"$ santi job create check '{JOB}' && expr 6 + 36"
            )
            self.wait_until(
                "42", "strand", "messages", strand, extract_value=lambda rows: rows[-1]["text"][-2:]
            )
            job = self.run_santi("job", "list")[0]["id"]
        with self.run_server():
            self.wait_until(
                "running", "job", "get", job, extract_value=lambda job_record: job_record["state"]
            )
            (self.home / ".santi/execution/go").touch()
            self.wait_until(
                "succeeded", "job", "get", job, extract_value=lambda job_record: job_record["state"]
            )
            assert "job-ran" in self.capture_output("santi", "job", "logs", job)
        self.capture_output("santi-mail", "--help")

    @contextmanager
    def run_server(self) -> Iterator[None]:
        with self.start("santi-api", "up") as server:
            try:
                assert server.stdout
                url = server.stdout.readline().removeprefix("santi-api listening on ").strip()
                key = self.capture_output("santi-api", "key").strip()
                self.client_variables = {"SANTI_API_URL": url, "SANTI_API_KEY": key}
                yield
            finally:
                server.terminate()
        assert server.returncode == 0

    def wait_until(self, expected: str, *arguments: str, extract_value: Any) -> None:
        deadline = time.monotonic() + 60
        while extract_value(response := self.run_santi(*arguments)) != expected:
            assert time.monotonic() < deadline, f"timed out waiting for {expected}: {response}"
            time.sleep(0.1)

    def run_python(self, code: str) -> str:
        """Run `code` with the .deb's interpreter."""
        return self.capture_output(str(PREFIX / "bin/python"), "-I", "-c", code)

    def run_santi(self, *arguments: str) -> Any:
        return json.loads(self.capture_output("santi", *arguments))

    def capture_output(self, program: str, *arguments: str) -> str:
        process = self.start(program, *arguments)
        text = process.communicate(timeout=60)[0]
        assert process.returncode == 0, f"{program} {arguments} failed: {text}"
        return text

    def start(self, program: str, *arguments: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [self.programs / program, *arguments],
            cwd=self.home,
            env=self.variables | (self.client_variables if program == "santi" else {}),
            user=self.user,
            group=self.user,
            extra_groups=[],
            stdout=subprocess.PIPE,
            text=True,
        )


def run_command(*command: object, **options: Any) -> str:
    return str(subprocess.check_output([str(entry) for entry in command], text=True, **options))


if __name__ == "__main__":
    main(*(Path(entry).resolve() for entry in sys.argv[1:]))
