"""docker-compose.yml, as it reads when every service is a process on this machine's loopback."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from deploy.machine import free_port

ROOT = Path(__file__).parent.parent
LOOPBACK = "127.0.0.1"

_VARIABLE = re.compile(r"\$\$|\$\{(\w+):([-?])([^}]*)\}")


@dataclass(frozen=True)
class Program:
    """`check` is a shell command that succeeds once it is ready. With none, it is a job."""

    command: list[str]
    environment: dict[str, str]
    check: str | None


class Compose:
    def __init__(self, settings: Mapping[str, str]) -> None:
        self._settings = settings
        self.services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
        self.ports: dict[str, int] = {}
        for name, service in self.services.items():
            if published := service.get("ports"):
                self.ports[name] = int(self.fill(published[0]).split(":")[1])
            elif "expose" in service:
                self.ports[name] = free_port()

    def fill(self, text: str) -> str:
        def value(found: re.Match[str]) -> str:
            name, operator, otherwise = found.groups()
            if not name:
                return "$"
            if operator == "?" and not self._settings.get(name):
                raise SystemExit(f"{name} is not set: {otherwise}")
            return self._settings.get(name) or otherwise

        return _VARIABLE.sub(value, text)

    def on_loopback(self, text: str) -> str:
        """Replace each service's address on the Compose network."""
        address = rf"\b({'|'.join(self.ports)}):\d+\b"
        return re.sub(address, lambda found: f"{LOOPBACK}:{self.ports[found[1]]}", text)

    def program(self, name: str, port: int | None = None) -> Program:
        """One of turnmill's own services. A replica after the first needs a `port`."""
        service: dict[str, Any] = self.services[name]
        port = port or self.ports.get(name)

        def listening_here(text: str) -> str:
            text = re.sub(r"(-port |127\.0\.0\.1:)\d+", rf"\g<1>{port}", text)
            return self.fill(text.replace("0.0.0.0", LOOPBACK))

        given = {key: value for key, value in service["environment"].items() if value}
        return Program(
            shlex.split(listening_here(service["command"])),
            {key: self.fill(self.on_loopback(value)) for key, value in given.items()},
            listening_here(service["healthcheck"]["test"]) if "healthcheck" in service else None,
        )
