"""Starting a fleet's workers."""

from collections.abc import Sequence

from turnmill.agents.importer import load_agent
from turnmill.api.deployment import Deployment
from turnmill.api.entry import require_keys
from turnmill.workers.brokers import check_broker
from turnmill.workers.fleet import WorkerOptions as WorkerOptions
from turnmill.workers.parent import supervise as supervise


def check_ready(deployment: Deployment, agents: Sequence[str]) -> None:
    """Raise here what would stop every process as it starts."""
    if deployment.broker_url:
        check_broker(deployment.broker_url)
    for reference in agents:
        require_keys(load_agent(reference))
