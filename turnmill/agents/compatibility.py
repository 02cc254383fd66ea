"""Whether edited code can finish a batch that an earlier version began."""

from turnmill.agents.definition import Definition, Member
from turnmill.codec import Json


def can_finish(code: Definition, frozen: Definition) -> bool:
    """True if the code differs only by more tools for its models, or more optional arguments.

    The model is still sent what was frozen, so it never learns of either. Anything else, such as
    another guardrail, would change the moves that the batch has recorded.
    """
    if code.authored.keys() != frozen.authored.keys():
        return False
    needed, offered = _all_but_tools(frozen), _all_but_tools(code)
    members = frozen.authored.items()
    return needed == offered and all(_has_tools(code.members[p], old) for p, old in members)


def _all_but_tools(definition: Definition) -> dict[str, str]:
    return {k: v for k, v in definition.interface.items() if not k.startswith("tool ")}


def _has_tools(new: Member, old: Member) -> bool:
    for_the_model = {tool.name for tool in new.setup.tools} if new.setup else set()
    return new.tools.keys() - old.tools.keys() <= for_the_model and all(
        name in new.tools and _accepts(new.tools[name], schema)
        for name, schema in old.tools.items()
    )


def _accepts(new: Json, old: Json) -> bool:
    """Whether arguments that fit the old schema mean the same under the new."""
    for keyword in new.keys() | old.keys():
        if keyword in ("properties", "$defs"):
            fits = all(new.get(keyword, {}).get(k) == v for k, v in old.get(keyword, {}).items())
        elif keyword == "required":
            fits = {*new.get(keyword, ())} <= {*old.get(keyword, ())}
        else:
            fits = new.get(keyword) == old.get(keyword)
        if not fits:
            return False
    return True
