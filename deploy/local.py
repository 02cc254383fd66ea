"""`make fleet`: the stack of docker-compose.yml, less Grafana, as processes on this machine."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import yaml
from dotenv import dotenv_values

from deploy.compose import LOOPBACK, ROOT, Compose, Program
from deploy.machine import free_port, postgres_programs

_PATIENCE = 120


class Fleet(ExitStack):
    """Keeps data and logs in `folder`. Leaving it stops the processes, last first."""

    def __init__(self, settings: Mapping[str, str], folder: Path, workers: int, demo: bool) -> None:
        super().__init__()
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.settings = {**settings, "PATH": path}
        self.folder, self.demo = folder.resolve(), demo
        self.compose = Compose(settings)
        self.worker_ports = {f"worker-{n + 1}": free_port() for n in range(workers)}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._start_postgres()
        self._start_redis()
        self._start_prometheus()
        program = self.compose.program
        agents = ROOT / self.compose.fill("${AGENTS_DIR:-deploy/agents}")
        self._run({"migrate": program("migrate")}, cwd=agents)
        self._write_exports(program("migrate").environment)
        if self.demo:
            self._run({"simulator": program("simulator")}, cwd=agents)
        workers = {name: program("worker", port) for name, port in self.worker_ports.items()}
        self._run({name: program(name) for name in ("console", "flower")} | workers, cwd=agents)
        if self.demo:
            self._run({"demo": program("demo")}, cwd=agents)

    def url(self, service: str) -> str:
        return f"http://{LOOPBACK}:{self.compose.ports[service]}"

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def _write_exports(self, environment: Mapping[str, str]) -> None:
        exports = self.folder / "env"
        exports.touch(mode=0o600)
        lines = (f"export {name}={shlex.quote(value)}\n" for name, value in environment.items())
        exports.write_text("".join(lines))

    def _start_postgres(self) -> None:
        data, port, programs = (
            self.folder / "postgres",
            self.compose.ports["postgres"],
            postgres_programs(),
        )
        # PostgreSQL refuses to run as root.
        user = "nobody" if os.geteuid() == 0 else None
        data.mkdir(mode=0o700, exist_ok=True)
        if user:
            shutil.chown(data, user)
        if not (data / "PG_VERSION").exists():
            script = (
                '"$0/initdb" -U turnmill -A scram-sha-256 -E UTF8 --locale=C '
                '--pwfile <(echo "$POSTGRES_PASSWORD") && '
                'echo CREATE DATABASE turnmill | "$0/postgres" --single postgres'
            )
            create = Program(["bash", "-c", script, str(programs)], {"PGDATA": str(data)}, None)
            self._run({"initdb": create}, user=user, cwd=data)
        command = [
            f"{programs}/postgres",
            "-D",
            str(data),
            "-h",
            LOOPBACK,
            "-p",
            str(port),
            "-k",
            "",
        ]
        check = f"'{programs}/pg_isready' -h {LOOPBACK} -p {port}"
        server = Program([*command, "-N", "300"], {}, check)
        # On SIGTERM it would wait for every client to leave.
        self._run({"postgres": server}, stop=signal.SIGINT, user=user, cwd=data)

    def _start_redis(self) -> None:
        port = self.compose.ports["redis"]
        # On standard input, the password stays out of the list of processes.
        script = 'exec redis-server - "$@" <<<"requirepass $REDIS_PASSWORD"'
        options = ["--bind", LOOPBACK, "--port", str(port), "--save", ""]
        check = f"REDISCLI_AUTH=$REDIS_PASSWORD redis-cli -p {port} ping | grep PONG"
        server = Program(["bash", "-c", script, "redis", *options], {}, check)
        self._run({"redis": server}, cwd=self.folder)

    def _start_prometheus(self) -> None:
        source = ROOT / "deploy/prometheus"
        config = yaml.safe_load(self.compose.on_loopback((source / "prometheus.yml").read_text()))
        config["rule_files"] = [str(source / name) for name in config["rule_files"]]
        for job in config["scrape_configs"]:
            if job.pop("dns_sd_configs", None):
                targets = [f"{LOOPBACK}:{port}" for port in self.worker_ports.values()]
                job["static_configs"] = [{"targets": targets}]
        (self.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=prometheus"]
        command.append(f"--web.listen-address={LOOPBACK}:{self.compose.ports['prometheus']}")
        check = f"curl -fsS {self.url('prometheus')}/-/ready"
        self._run({"prometheus": Program(command, {}, check)}, cwd=self.folder)

    def _run(
        self, programs: Mapping[str, Program], stop: int = signal.SIGTERM, **options: Any
    ) -> None:
        """Start these together, and wait until each is ready or, if it is a job, has succeeded."""
        started: list[subprocess.Popen[bytes]] = []
        self.callback(_stop, started, stop)
        for name, program in programs.items():
            with self.log(name).open("wb") as log:
                # A session of its own keeps Ctrl-C from the ledger while the workers drain.
                process = self.processes[name] = subprocess.Popen(
                    program.command,
                    env=self.settings | program.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    **options,
                )
            started.append(process)
        deadline = time.monotonic() + _PATIENCE
        for name, program in programs.items():
            while not self._is_ready(name, program.check):
                if self.processes[name].returncode or time.monotonic() > deadline:
                    raise SystemExit(f"{name} did not start:\n{self.log(name).read_text()[-2000:]}")
                time.sleep(0.25)

    def _is_ready(self, name: str, check: str | None) -> bool:
        status = self.processes[name].poll()
        if status is not None or not check:
            return status == 0
        direct = self.settings | {"no_proxy": LOOPBACK}
        return subprocess.run(check, shell=True, env=direct, capture_output=True).returncode == 0


def _stop(processes: list["subprocess.Popen[bytes]"], number: int) -> None:
    for process in processes:
        process.send_signal(number)
    try:
        for process in processes:
            process.wait()
    except KeyboardInterrupt:  # A second Ctrl-C does not wait for the drain.
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser("python -m deploy.local", description=__doc__)
    parser.add_argument("--workers", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("--data", type=Path, default=".turnmill/fleet", help="default: %(default)s")
    arguments = parser.parse_args()
    settings = {k: v for k, v in dotenv_values(".env").items() if v} | dict(os.environ)
    demo = "demo.py" in settings.get("AGENTS", "demo.py").split()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    fleet = Fleet(settings, arguments.data, arguments.workers, demo)
    with suppress(KeyboardInterrupt), fleet:
        fleet.start()
        for service in ("console", "flower", "prometheus"):
            print(f"{service.capitalize():<11}{fleet.url(service)}")
        print("Log in with TURNMILL_TOKEN from .env; Flower's user is turnmill.")
        print(f"To point a shell's commands at this fleet: source {arguments.data}/env")
        print(f"The logs are in {arguments.data}. Ctrl-C drains and stops the fleet.", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
