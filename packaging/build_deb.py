"""Build the .deb from a wheel: build_deb.py WHEEL.

The package carries its own interpreter. pip picks wheels for this system's C library, so build on
the oldest Debian release that the package is for. It needs micromamba, and a Python that has pip.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from string import Template

from interpreter import install_interpreter

REPOSITORY = Path(__file__).resolve().parent.parent
PYTHON_VERSION = (REPOSITORY / ".python-version").read_text().strip()
PREFIX = Path("usr/lib/santi")
DOCUMENTS = Path("usr/share/doc/santi")


def main(wheel: Path) -> None:
    os.umask(0o022)
    release = tomllib.loads((REPOSITORY / "plumb.toml").read_text())["release"]
    payload = REPOSITORY / release["deb"]["root"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(shutil.copytree(payload / "root", Path(temporary_directory, "root")))
        licenses = root / DOCUMENTS / "licenses"
        components = install_interpreter(PYTHON_VERSION, root / PREFIX, "/" / PREFIX, licenses)
        install_wheel(root, wheel)
        add_programs(root, release["binaries"])
        add_documents(root / DOCUMENTS, components)
        reject_build_paths(root, [temporary_directory, str(wheel)])
        add_control(root, payload, version=wheel.name.split("-")[1])
        # The checkout's modes depend on its owner's umask.
        run_command("chmod", "-R", "u=rwX,go=rX,a-s", root)
        run_command("dpkg-deb", "--root-owner-group", "-Zxz", "-z2", "--build", root, wheel.parent)


def install_wheel(root: Path, wheel: Path) -> None:
    prefix = root / PREFIX
    pip = (sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "--quiet")
    run_command(
        *pip, "--no-compile", "--constraint", REPOSITORY / "constraints.txt", f"{wheel}[acp,mcp]"
    )
    for origin_file in prefix.rglob("direct_url.json"):  # It holds the wheel's path.
        origin_file.unlink()
    # The santi user cannot write bytecode there, and would compile everything at each start.
    options = ("-q", "-f", "-j0", "--invalidation-mode=unchecked-hash", "-s", root, "-p", "/")
    run_command(prefix / "bin/python", "-I", "-B", "-m", "compileall", *options, prefix / "lib")


def add_programs(root: Path, names: list[str]) -> None:
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    scripts = root / PREFIX / "bin"
    for script in list(scripts.iterdir()):
        if script.name != "python":
            script.unlink()
    (root / "usr/bin").mkdir()
    for name in names:
        module, function = project["scripts"][name].split(":")
        (scripts / name).write_text(
            f"#!/{PREFIX}/bin/python -I\n"
            f"from {module} import {function}\n\nraise SystemExit({function}())\n"
        )
        (scripts / name).chmod(0o755)
        (root / "usr/bin" / name).symlink_to(Path("../lib/santi/bin", name))


def add_documents(directory: Path, components: list[str]) -> None:
    shutil.copytree(REPOSITORY / "docs", directory, dirs_exist_ok=True)
    shutil.copy(REPOSITORY / "santi.example.toml", directory)
    (directory / "copyright").write_text(
        f"{(REPOSITORY / 'LICENSE').read_text()}\n"
        "The licence of each bundled Python library is in its .dist-info directory, in\n"
        f"/{PREFIX}/lib/python{PYTHON_VERSION}/site-packages.\n\n"
        f"The interpreter has these components, whose licences are in /{DOCUMENTS}/licenses:\n\n"
        + "".join(f"  {component}\n" for component in components)
    )


def reject_build_paths(root: Path, build_paths: list[str]) -> None:
    """At run time, such a path is missing or, under /tmp, open to any user."""
    for path in root.rglob("*"):
        if path.is_symlink() or path.is_file():
            content = bytes(path.readlink()) if path.is_symlink() else path.read_bytes()
            for build_path in build_paths:
                if build_path.encode() in content:
                    sys.exit(f"/{path.relative_to(root)} contains the build path {build_path}.")


def add_control(root: Path, payload: Path, version: str) -> None:
    control = Template((payload / "control").read_text()).substitute(
        version=version,
        architecture=run_command("dpkg", "--print-architecture").strip(),
        size=run_command("du", "-sk", root).split()[0],
        libc=platform.libc_ver()[1],
    )
    shutil.copytree(payload, root / "DEBIAN", ignore=shutil.ignore_patterns("root"))
    (root / "DEBIAN/control").write_text(control)


def run_command(*command: object) -> str:
    return subprocess.check_output([str(argument) for argument in command], text=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
