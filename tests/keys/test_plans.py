"""The statements that every step or row runs find their rows by an index."""

import re

from sqlalchemy import event

from tests.keys.desk import ticket

GROWING = "turnmill_(rows|runs|records|effects|latest|aliases)"


def test_a_second_night_scans_no_table_that_grows(ledger, desk):
    agent = desk.agent(refund={"once_per": "order_id"})
    engine = desk.run([ticket(1, "refund A 20")], "monday", agent).deployment.database.engine
    seen = {}

    def note(connection, cursor, statement, parameters, context, many):
        if statement.startswith("SELECT") and re.search(GROWING, statement):
            seen[statement] = parameters

    event.listen(type(engine), "before_cursor_execute", note)
    try:
        batch = desk.run([ticket(1, "refund A 20!"), ticket(2, "refund B 5")], "tuesday", agent)
    finally:
        event.remove(type(engine), "before_cursor_execute", note)
    assert any("turnmill_latest" in statement for statement in seen)
    with batch.deployment.database.reading() as tx:
        assert scans(tx, "SELECT input FROM turnmill_rows WHERE prompt = 'x'", ())
        assert [each for each, values in seen.items() if scans(tx, each, values)] == []


def scans(tx, statement, parameters):
    explain = "EXPLAIN" if tx.on_postgres else "EXPLAIN QUERY PLAN"
    found = tx.connection.exec_driver_sql(f"{explain} {statement}", parameters)
    plan = "".join(f"{line[-1]}\n" for line in found)
    return re.search(rf"Scan .*on {GROWING}.*\n(?! *Index Cond)|SCAN ({GROWING}|homes)", plan)
