"""Serve's applications outlive whoever made them, so ours are named for the Ray job of their server."""

import re

import ray
from ray import serve
from ray._private import state


def app_name(number: int, base_name: str) -> str:
    label = re.sub(r"[^A-Za-z0-9]+", "-", base_name)[-40:].strip("-")
    return f"gateway-{ray.get_runtime_context().get_job_id()}-{number}-{label}"


def delete_orphans() -> None:
    """Those of servers that were killed."""
    dead = tuple(f"gateway-{job['JobID']}-" for job in state.jobs() if job["IsDead"])
    for name in serve.status().applications:
        if name.startswith(dead):
            serve.delete(name, _blocking=False)
