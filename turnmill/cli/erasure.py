"""Commands that make the ledger forget. Each first shows what it would remove."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from turnmill.cli import arguments as a

if TYPE_CHECKING:
    from turnmill.api.erasure import Erased

commands = typer.Typer()

DryRun = Annotated[bool, Option("--dry-run", help="Only show what would be removed.")]


@commands.command()
def erase(
    where: Annotated[
        list[str],
        Option(metavar="COLUMN=VALUE", help="Rows whose input has this. May be repeated."),
    ],
    dry_run: DryRun = False,
    yes: a.Yes = False,
    json: a.Json = False,
) -> None:
    """Remove all that is held of some rows, from every batch."""
    from turnmill.api import erasure

    _confirmed(partial(erasure.erase, where), dry_run, yes, json)


@commands.command()
def prune(
    older_than: Annotated[str, Option(metavar="AGE", help="Such as 30d or 12h.")],
    dry_run: DryRun = False,
    yes: a.Yes = False,
    json: a.Json = False,
) -> None:
    """Erase the rows that ended long ago, and give the space back."""
    from turnmill.api import erasure

    _confirmed(partial(erasure.prune, older_than), dry_run, yes, json)


def _confirmed(remove: "Callable[..., Erased]", dry_run: bool, yes: bool, json: bool) -> None:
    from turnmill.cli.terminal import ask, counted, report_json, say

    found = remove(dry_run=True)
    for name, rows in found.batches.items():
        say(f"{name}: {counted(rows, 'row')}")
    what = counted(found.rows, "row") + f" and {found.memories:,} of the memories" * bool(
        found.memories
    )
    if dry_run:
        say(f"This would erase {what}.")
    else:
        if found.rows:
            ask(f"This erases {what} for good, with their results and transcripts.", yes=yes)
        # With nothing to erase, an earlier command may still have left the end of its work.
        found = remove() if found.rows or yes else found
        say(f"Erased {counted(found.rows, 'row')}." if found.rows else "There is nothing to erase.")
    for note in found.notes:
        say(note, "yellow")
    if json:
        report_json(found)
