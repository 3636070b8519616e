"""Run the real `santi` executable, with pipes or on an emulated terminal."""

import fcntl
import json
import os
import select
import struct
import subprocess
import sys
import termios
import time
from contextlib import ExitStack
from pathlib import Path

import pyte

SANTI = str(Path(sys.executable).with_name("santi"))
TIMEOUT_SECONDS = 60


class CliRunner(ExitStack):
    """Runs commands against one URL, and kills those still running when it closes."""

    def __init__(self, url):
        super().__init__()
        self.env = {"PATH": os.environ["PATH"], "TERM": "xterm-256color", "SANTI_API_URL": url}

    def __call__(self, *args, **options):
        """Run a command, assert that it succeeds, and return its decoded JSON output."""
        return json.loads(self.run(*args, **options).stdout)

    def run(self, *args, status=0, env=None, **options):
        options = {"input": "", "text": True, "timeout": TIMEOUT_SECONDS} | options
        env = self.env | (env or {})
        result = subprocess.run([SANTI, *args], env=env, capture_output=True, **options)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in str(result.stderr)
        return result

    def start(self, *args):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return self._spawn_process([SANTI, *args], text=True, **pipes)

    def open_terminal(self, *args, columns=100, rows=40):
        master_fd, slave_fd = os.openpty()
        self.callback(os.close, master_fd)
        fcntl.ioctl(master_fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        command = ["setsid", "--ctty", SANTI, *args]
        process = self._spawn_process(command, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd)
        os.close(slave_fd)
        return Terminal(process, master_fd, pyte.Screen(columns, rows))

    def _spawn_process(self, command, **options):
        # A background shell job ignores SIGINT, and its children would inherit that.
        command = ["env", "--default-signal=INT", *command]
        process = self.enter_context(subprocess.Popen(command, env=self.env, **options))
        self.callback(process.kill)
        return process


class Terminal:
    def __init__(self, process, descriptor, screen):
        self.screen = screen
        self.raw = b""
        self._process = process
        self._descriptor = descriptor
        self._stream = pyte.ByteStream(screen)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def send_keys(self, keys):
        os.write(self._descriptor, keys.encode())

    def wait_for_text(self, text):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while text not in self.text:
            assert self._read_output(deadline), f"the process exited without {text!r}:\n{self.text}"

    def get_color(self, text):
        """Return the foreground colour of the first occurrence of `text`."""
        row, line = next(each for each in enumerate(self.screen.display) if text in each[1])
        return self.screen.buffer[row][line.index(text)].fg

    def wait_for_exit(self):
        """Read output until EOF, and return the exit status."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self._read_output(deadline):
            pass
        return self._process.wait(TIMEOUT_SECONDS)

    def _read_output(self, deadline):
        remaining_seconds = max(deadline - time.monotonic(), 0)
        assert select.select([self._descriptor], [], [], remaining_seconds)[0], (
            f"timeout:\n{self.text}"
        )
        try:
            data = os.read(self._descriptor, 65536)
        except OSError:
            return False
        self.raw += data
        self._stream.feed(data)
        return True
