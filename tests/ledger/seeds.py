"""The least that a ledger needs before steps can be claimed."""

import secrets

from turnmill.agents.definition import Definition
from turnmill.ledger import batches, ids
from turnmill.ledger.leases import Lease, Offer


def new_batch(tx, rows):
    batch = batches.create(tx, secrets.token_hex(8), Definition("agent", {}), "infer", "")
    keys = (ids.row_key(batch.id, row) for row in range(1, rows + 1))
    batches.add_rows(tx, [batches.Input(key, b"{}", b"{}") for key in keys], [])
    batches.amend(tx, batch.id, state="active", total=rows)
    return batch.id


def new_lease(database):
    lease = Lease(database)
    database.write(lease.begin, "process", "worker", Offer({}, None, 1))
    lease.release()
    return lease.id
