"""Three nats-servers, set up as the chart does it, with a store small enough to fill."""

import json
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

from chaos.member import Member
from chaos.workloads import SPACE
from tuplegrid.server.binary import find_server
from tuplegrid_space.bucket import Bucket

_CAPACITY = 64 * 2**20


class Server(Member):
    def __init__(self, host, hosts, folder):
        self.host = host
        name = f"nats-{hosts.index(host)}"
        config = {
            "server_name": name,
            "http_port": 8222,
            "jetstream": {"store_dir": str(folder / name), "sync_interval": "always"},
            "accounts": {
                "tuplegrid": {
                    "users": [{"user": "tuplegrid", "password": "chaos"}],
                    "jetstream": {"max_file": _CAPACITY * len(hosts)},
                }
            },
            "cluster": {
                "name": "chaos",
                "port": 6222,
                "no_advertise": True,
                "ping_interval": "2s",
                "ping_max": 3,
                "routes": [f"nats://{each.address}:6222" for each in hosts],
            },
        }
        (path := folder / f"{name}.conf").write_text(json.dumps(config, indent=2))
        super().__init__("server", name, [*host.enter, find_server(), "--config", path], folder)
        self.url = f"nats://tuplegrid:chaos@{host.address}:4222"

    def leads(self):
        """Whether it takes itself for the leader of the space's stream."""
        with (
            suppress(OSError, HTTPException, LookupError),
            closing(HTTPConnection(self.host.address, 8222, timeout=1)) as monitor,
        ):
            monitor.request("GET", "/jsz?streams=true&acc=tuplegrid")
            streams = json.load(monitor.getresponse())["account_details"][0]["stream_detail"]
            leaders = {stream["name"]: stream["cluster"].get("leader") for stream in streams}
            return leaders[Bucket.STREAM_PREFIX + SPACE] == self.name
        return False
