"""What the routes are served from."""

from dataclasses import dataclass

from gateway.config.settings import Access
from gateway.service.live import LiveModels
from gateway.service.metrics import Metrics
from gateway.service.quotas import Quotas
from gateway.service.registry import Registry
from gateway.store.state import State


@dataclass(frozen=True)
class Services:
    registry: Registry
    live: LiveModels
    state: State
    quotas: Quotas
    metrics: Metrics
    access: Access
