"""Long-term memory: texts in the ledger, found by their meaning."""

from turnmill.errors import DefinitionError

try:
    from turnmill.memory.agent_memory import Memory
    from turnmill.memory.store import Match, MemoryStore
except ModuleNotFoundError as error:
    raise DefinitionError(
        f"Long-term memory needs {error.name}. Install it: pip install 'turnmill[memory]'"
    ) from None

__all__ = ["Match", "Memory", "MemoryStore"]
