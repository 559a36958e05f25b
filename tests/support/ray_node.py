"""A further node of a `LocalRay`, until its standard input closes. `ray start` refuses to join one on loopback."""

import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

address, directory = sys.argv[1:]
parameters = RayParams(
    gcs_address=address,
    node_ip_address="127.0.0.1",
    temp_dir=directory,
    resources={"TPU": 0},
    object_store_memory=128 << 20,
    dashboard_agent_listen_port=0,
)
node = Node(parameters, head=False, shutdown_at_exit=False)
print(node.node_id, flush=True)
sys.stdin.read()
node.kill_all_processes(check_alive=False)
