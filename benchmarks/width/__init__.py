"""CPU time of every part of turnmill, on a small input and on one a hundred times larger.

    python -m benchmarks.width [NAME...]

A NAME is a scenario, such as `held_calls`, or a module of them, such as `tools`. Each scenario runs
three times in this process, on a new SQLite ledger: to warm up, small, and large. Threads and ended
child processes count. The simulator and the web, mail and MCP servers do not.

`benchmarks.width.many` measures many batches at once, and `benchmarks.width.held` a batch beside
many held calls.

Linear work has a ratio of 100 at most, and less the more of its cost is fixed.
"""
