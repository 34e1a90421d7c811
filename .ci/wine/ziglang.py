"""Replace `python -m ziglang` under Wine 8, which lacks the file locks that Zig needs on Windows.

This writes its arguments to a file. `.ci/windows` runs the Linux build of Zig on them, and writes
the exit status to another file.
"""

import os
import sys
import time
from pathlib import Path

POLL_SECONDS = 0.2

directory = Path(os.environ["ZIG_REQUEST_DIRECTORY"])
linux_arguments = [argument.replace("\\", "/").replace("Z:", "") for argument in sys.argv[1:]]
partial_file = directory / "zig_arguments.partial"  # Renamed, so that it appears atomically.
partial_file.write_text("\0".join(linux_arguments))
partial_file.rename(directory / "zig_arguments")

status_file = directory / "zig_status"
while not status_file.exists():
    time.sleep(POLL_SECONDS)
sys.exit(int(status_file.read_text()))
