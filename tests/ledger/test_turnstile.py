from turnmill.ledger import turnstile


def test_a_line_that_stands_still_holds_nobody_up_and_keeps_its_size(monkeypatch):
    monkeypatch.setattr(turnstile, "_PATIENCE", 0.01)
    line = turnstile.Turnstile(1)
    with line.turn(), line.turn():
        pass
    assert [line._places.acquire(blocking=False) for _ in range(2)] == [True, False]
