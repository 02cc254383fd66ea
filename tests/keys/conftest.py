import pytest

from tests.keys.desk import Desk


@pytest.fixture
def desk(stage):
    return Desk(stage)
