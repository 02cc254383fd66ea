"""Finding ports and programs on this machine."""

import os
import shutil
import socket
from pathlib import Path


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def postgres_programs() -> Path:
    """The folder that holds initdb and postgres. Debian keeps it off the PATH."""
    if chosen := os.environ.get("POSTGRES_BIN"):
        return Path(chosen).resolve()
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    if found[-1] is None:
        raise SystemExit("PostgreSQL is not installed. Run scripts/install-servers.")
    return Path(found[-1]).resolve().parent
