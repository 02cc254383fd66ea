"""A tool's docstring: the arguments' section goes to the schema, and all the rest to the model."""

import re
import textwrap
from collections import Counter

import docstring_parser
from docstring_parser import DocstringStyle

_TITLE = r"(?:Args|Arguments|Params|(?:Other )?Parameters|Keyword Arg(?:ument)?s)"
_DEEPER = r"(?:\n+(?P=indent)[ \t]+\S.*)"
_NUMPY_ENTRY = r"(?:\n+[*\w, ]+(?: ?:.*)?(?:\n+[ \t]+\S.*)+|\n+[*\w]+ : .*)"
# The library's parsers drop the text that they have no place for, so each is given only its part.
_SECTIONS = [
    (DocstringStyle.GOOGLE, "Args:", rf"^(?P<indent> *){_TITLE}: *(?P<body>{_DEEPER}+)"),
    (
        DocstringStyle.NUMPYDOC,
        "Parameters\n----------",
        rf"^{_TITLE} *\n-{{3,}} *(?P<body>{_NUMPY_ENTRY}+)",
    ),
    (
        DocstringStyle.REST,
        "",
        rf"^(?P<indent> *)(?P<body>:(?:param(?:eter)?|arg(?:ument)?|keyword|type) .*{_DEEPER}*)",
    ),
    (DocstringStyle.EPYDOC, "", rf"^(?P<indent> *)(?P<body>@(?:param|keyword|type) .*{_DEEPER}*)"),
]


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description of the whole, which keeps what cannot be read, and of each argument."""
    notes: dict[str, str] = {}
    for style, title, pattern in _SECTIONS:
        for section in re.finditer(pattern, text, re.MULTILINE):
            body = section["body"] if title else textwrap.dedent(section[0])
            if not title and body[1:].startswith("type "):
                text = text.replace(section[0], "", 1)
            elif found := _notes(f"Summary.\n\n{title}{body}", style):
                notes |= found
                text = text.replace(section[0], "", 1)
    text = re.sub(r"\n{3,}", "\n\n", text).strip()
    return _tidied(text) if notes else text, notes


def _tidied(text: str) -> str:
    """Put what it returns in plain words, whatever the style, if that loses nothing."""
    parsed = docstring_parser.parse(text)
    if not (returns := parsed.returns) or not returns.description:
        return text
    parts = [parsed.description, f"Returns: {returns.description}"]
    tidy = "\n\n".join(part.strip() for part in parts if part)
    kept = re.findall(r"\w+", f"{tidy} {returns.type_name} return returns rtype")
    return tidy if Counter(re.findall(r"\w+", text)) <= Counter(kept) else text


def _notes(section: str, style: DocstringStyle) -> dict[str, str]:
    try:
        parsed = docstring_parser.parse(section, style)
    except docstring_parser.ParseError:
        return {}
    notes = {
        name.strip(): each.description or ""
        for each in parsed.params
        for name in each.arg_name.split(",")
    }
    return notes if all(name.lstrip("*").isidentifier() for name in notes) else {}
