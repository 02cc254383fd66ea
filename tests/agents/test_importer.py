import sys
from pathlib import Path

import pytest

from turnmill.agents.importer import load_agent

AGENT = "from turnmill import Agent\n{imports}\nagent = Agent(NAME)\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)

    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)

    yield write
    for name in set(sys.modules) - before:
        if name.startswith(("shop", "naming")):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("imports", "marked"),
    [
        ("from ..naming import NAME", True),
        ("from ..naming import NAME", False),
        ("from shop.naming import NAME", True),
        ("from naming import NAME", True),
    ],
)
def test_a_file_inside_a_package_imports_its_neighbours(project, imports, marked):
    project({f"src/shop/{folder}naming.py": "NAME = 'desk'" for folder in ("", "help/")})
    project({f"src/shop/{folder}__init__.py": "" for folder in ("", "help/") if marked})
    project({"src/shop/help/agent.py": AGENT.format(imports=imports)})
    assert load_agent("src/shop/help/agent.py").name == "desk"


def test_an_agent_that_the_application_imports_exists_once(project):
    project({"shop/__init__.py": "from .desk import agent", "shop/naming.py": "NAME = 'desk'"})
    project({"shop/desk.py": AGENT.format(imports="from .naming import NAME")})
    assert load_agent("shop/desk.py") is sys.modules["shop"].agent


def test_a_package_does_not_take_the_place_of_another_of_its_name(project):
    project({"email/__init__.py": "", "email/naming.py": "NAME = 'desk'"})
    project({"email/agent.py": AGENT.format(imports="from naming import NAME")})
    assert load_agent("email/agent.py").name == "desk"
    assert "email.agent" not in sys.modules
