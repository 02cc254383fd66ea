"""One person's seeded mix of commands, edits and mishaps, with a model of what must come of it."""

import json
import os
import random
import signal
import time
from pathlib import Path

from tests.journeys import judge, shop
from tests.journeys.commands import Command
from turnmill.simulator import Fault, Simulator

# A command that takes longer has hung.
PATIENCE = 150
_ROWS = 12
_BUDGET_STEP = 0.03
_ROUNDS_TO_FINISH = 12
_ROOT = Path(__file__).parents[2]

# How often each is chosen.
_MOVES = {
    "run": 6,
    "kill": 5,
    "interrupt": 1,
    "let_finish": 2,
    "edit_code": 4,
    "decide": 4,
    "decide_stale": 2,
    "retry": 2,
    "pause": 1,
    "change_budget": 2,
    "outage": 2,
}


class Offence(AssertionError):
    pass


class Journey:
    """The seed fixes the agent and each move, but not the timing of the processes."""

    def __init__(self, folder, seed, team=None, economy=None, database_url=None):
        self.folder, self.random, self.story = folder, random.Random(seed), []
        chosen = self.random.choice(shop.TEAMS), self.random.random() < 0.25
        self.design = shop.Design(team or chosen[0], sequential=self.random.random() < 0.5)
        self.economy = chosen[1] if economy is None else economy
        self.model, self.diary = shop.Model(self.design.team), judge.Diary()
        self.rows = [{"id": str(n), "text": "x"} for n in range(1, _ROWS + 1)]
        self.input, self.batch = "tickets.jsonl", "shop-tickets"
        self.budget = self.ceiling = _BUDGET_STEP
        self.running, self.decided = [], []
        self._environment = os.environ | {"PYTHONPATH": str(_ROOT), "COLUMNS": "300"}
        self._environment["PYTHONDONTWRITEBYTECODE"] = "1"
        if database_url:
            self._environment["TURNMILL_DATABASE_URL"] = database_url
            self._environment["TURNMILL_LEASE_SECONDS"] = "4"

    def travel(self, moves):
        """Raises Offence."""
        with Simulator(self.model, 0.03, keep_bodies=False, batch_duration=0.2) as self.provider:
            self._environment |= self.provider.env
            try:
                self._write_agent()
                self._write_rows()
                self._command("submit", "agent.py", self.input, *self._options())
                for name in self.random.choices([*_MOVES], [*_MOVES.values()], k=moves):
                    self._tell(name)
                    getattr(self, name)()
                    self._judge()
                self._finish()
            finally:
                for command in self.running:
                    command.signal(signal.SIGKILL)
                    command.wait(PATIENCE)

    def run(self):
        if len(self.running) < 2:
            self._start()
        self._watch(self.random.randint(1, 12))

    def kill(self):
        if not self.running:
            self.run()
        if self.running:
            victim = self.random.choice(self.running)
            victim.signal(signal.SIGKILL)
            victim.wait(PATIENCE)
            self.diary.kills.append(time.time())

    def interrupt(self):
        """Only once it is at work, since Python cannot be interrupted cleanly as it starts."""
        at_work = {effect.pid for effect in shop.effects(self.folder)}
        for command in self.running:
            if command.pid in at_work:
                command.signal(signal.SIGINT)
                self._wait(command)

    def let_finish(self):
        for command in self.running or [self._start()]:
            self._wait(command)

    def edit_code(self):
        design = self.design
        match self.random.choice(["sequential", "idempotent", "limit"]):
            case "sequential":
                design.sequential = not design.sequential
            case "idempotent":
                design.idempotent = not design.idempotent
            case "limit":
                design.max_iterations = 6 - design.max_iterations
        self._write_agent()

    def decide(self, share=0.6):
        """As a careful person would, who looks in the tools' log before anything runs again."""
        for held in json.loads(self._command("approvals", "--json").out):
            if self.random.random() > share:
                continue
            order, made = held["arguments"]["order"], shop.effects(self.folder)
            done = [each for each in made if (each.tool, each.order) == (held["tool"], order)]
            if done and held["reason"] != "approval":
                decision = "approve", held["id"], "--result", done[0].receipt
            elif held["reason"] == "approval" and self.random.random() < 0.2:
                decision = "reject", held["id"]
                self.diary.rejected.add(order)
            else:
                decision = "approve", held["id"]
                self.diary.approved.add((order, held["arguments"].get("amount")))
            self._command(*decision, allowed=(0, 2) if self.running else (0,))
            self.decided.append(held["id"])

    def decide_stale(self):
        if self.decided:
            self._command("approve", self.random.choice(self.decided), allowed=[2])

    def retry(self):
        self._command("retry", self.batch)

    def pause(self):
        self._command("pause", self.batch)
        for command in self.running:
            self._wait(command)
        self._command("resume", self.batch)

    def change_budget(self):
        budget = round(max(0.01, self.budget + self.random.choice([-1, 1, 2]) * 0.02), 2)
        self.ceiling = max(self.ceiling, budget)
        if self._command("resume", self.batch, "--budget", budget, allowed=(0, 2)).status == 0:
            self.budget = budget

    def outage(self):
        faults = Fault.overloaded(), Fault.server_error(), Fault.no_credit(), Fault.dropped()
        self.model.fault = self.random.choice(faults)
        self.run()
        self.model.fault = None

    def _finish(self):
        """Mend everything. Then the same command, with decisions and retries, ends every row."""
        self.design.max_iterations = 5
        self._write_agent()
        for command in self.running:
            self._wait(command)
        self._judge()
        self.budget = self.ceiling = 100
        for _ in range(_ROUNDS_TO_FINISH):
            self._tell("finish")
            self._command("resume", self.batch, "--budget", self.budget)
            self.decide(share=1)
            self.retry()
            status = self._wait(last := self._start())
            self._judge()
            if status == 0:
                break
        self._require(status == 0, f"the batch never finished: {last.err}")
        calls = self.model.calls
        self._require(self._wait(self._start()) == 0, "a finished batch did not stay so")
        self._require(self.model.calls == calls, "a finished batch called the model")

    def _options(self):
        return "--budget", self.budget, *["--economy"] * self.economy

    def _start(self):
        out = f"out{len(self.story)}.jsonl"
        command = self._spawn("run", "agent.py", self.input, "-o", out, *self._options())
        command.output, command.rows = self.folder / out, [dict(row) for row in self.rows]
        self.running.append(command)
        return command

    def _spawn(self, *arguments):
        command = Command(self.folder, self._environment, arguments)
        self._tell(f"    {command}")
        return command

    def _command(self, *arguments, allowed=(0,)):
        command = self._spawn(*arguments)
        self._wait(command)
        self._check_exit(command, allowed)
        return command

    def _wait(self, command):
        if (status := command.wait(PATIENCE)) is None:
            command.signal(signal.SIGKILL)
            self._require(False, f"{command} hung: {command.err}")
        return status

    def _watch(self, events):
        """Until so many model calls and effects have been seen, or there will be no more soon."""

        def seen():
            return self.model.calls + len(shop.effects(self.folder))

        enough, patience = seen() + events, time.monotonic() + 5
        while seen() < enough and time.monotonic() < patience:
            if all(command.status is not None for command in self.running):
                return
            time.sleep(0.005)

    def _judge(self):
        offences = []
        for command in [each for each in self.running if each.status is not None]:
            self.running.remove(command)
            # Another command may have raised the budget, and spent it, as this one started.
            overtaken = command.status == 2 and "cannot be its ceiling" in command.err
            if not command.signalled and not overtaken:
                self._check_exit(command, (0, 1, 3))
                results = [*map(json.loads, command.output.read_text().splitlines())]
                effects = shop.effects(self.folder)
                offences += judge.result_offences(command.rows, results, effects, self.diary)
                offences += self._failures(results)
        offences += judge.effect_offences(shop.effects(self.folder), self.diary)
        offences += judge.payment_offences(self.model, self.diary)
        if (bill := self.provider.stats.bill) > self.ceiling + 1e-9:
            offences.append(f"the bill of ${bill:.4f} is past the ceiling of ${self.ceiling:.2f}")
        self._require(not offences, "; ".join(offences))

    def _failures(self, results):
        for result in results:
            id, kind = result["input"]["id"], (result["error"] or {}).get("kind")
            excused = {None, "max_iterations", *["provider"] * (id in self.model.refused)}
            if kind not in excused and not (kind == "crashed" and len(self.diary.kills) >= 4):
                yield f"row {id} failed: {result['error']}"

    def _check_exit(self, command, allowed):
        sound = command.status in allowed and "Traceback" not in command.err
        self._require(sound, f"{command} ended with {command.status}: {command.err}")

    def _write_agent(self):
        self._write("agent.py", self.design.source())

    def _write_rows(self):
        self._write(self.input, "".join(f"{json.dumps(row)}\n" for row in self.rows))

    def _write(self, name, text):
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").replace(self.folder / name)

    def _tell(self, what):
        self.story.append(f"{time.time() % 1000:7.2f} {what}")

    def _require(self, condition, offence):
        if not condition:
            setting = f"{self.design}, economy={self.economy}, in {self.folder}"
            raise Offence("\n".join([*self.story, setting, offence]))
