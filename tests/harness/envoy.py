"""A real Envoy, which is what Higress is built on, with Higress's timeouts and buffer size."""

import json

from tests.harness.programs import Process, free_port, program

_TYPE = "type.googleapis.com/envoy.extensions"


def _address(port):
    return {"socket_address": {"address": "127.0.0.1", "port_value": port}}


class Envoy(Process):
    """Sends `prefix` to each ready replica in turn, and never retries: whatever a replica drops, the client sees."""

    def __init__(self, folder, prefix, replicas):
        port = free_port()
        route = {"match": {"path_separated_prefix": prefix}, "route": {"cluster": "sidecar", "timeout": "0s"}}
        http = {
            "@type": f"{_TYPE}.filters.network.http_connection_manager.v3.HttpConnectionManager",
            "stat_prefix": "gateway",
            "stream_idle_timeout": "180s",
            "common_http_protocol_options": {"idle_timeout": "180s"},
            "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
            "http_filters": [{"name": "router", "typed_config": {"@type": f"{_TYPE}.filters.http.router.v3.Router"}}],
        }
        listener = {
            "address": _address(port),
            "per_connection_buffer_limit_bytes": 32768,
            "filter_chains": [{"filters": [{"name": "http", "typed_config": http}]}],
        }
        # Polling /readyz stands in for Kubernetes, which takes a pod that is leaving out of the gateway's endpoints.
        readiness = {
            "http_health_check": {"path": "/readyz", "host": "127.0.0.1"},
            "timeout": "5s",
            "interval": "0.05s",
            "no_traffic_interval": "0.05s",
            "healthy_threshold": 1,
            "unhealthy_threshold": 1,
        }
        endpoints = [
            {"endpoint": {"address": _address(replica.mcp_port), "health_check_config": {"port_value": replica.port}}}
            for replica in replicas
        ]
        upstream_http = {
            "@type": f"{_TYPE}.upstreams.http.v3.HttpProtocolOptions",
            "common_http_protocol_options": {"idle_timeout": "10s"},
            "explicit_http_config": {"http_protocol_options": {}},
        }
        cluster = {
            "name": "sidecar",
            "load_assignment": {"cluster_name": "sidecar", "endpoints": [{"lb_endpoints": endpoints}]},
            "health_checks": [readiness],
            "common_lb_config": {"healthy_panic_threshold": {"value": 0}},
            "typed_extension_protocol_options": {
                "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": upstream_http
            },
        }
        config = folder / f"envoy-{port}.json"
        config.write_text(json.dumps({"static_resources": {"listeners": [listener], "clusters": [cluster]}}))
        command = [
            program("envoy", "run .ci/run"),
            "--config-path",
            config,
            "--concurrency",
            1,
            "--disable-hot-restart",
        ]
        super().__init__(command, port=port, log_path=folder / f"envoy-{port}.log")
        self.url = f"http://127.0.0.1:{port}"

    def ready(self):
        return "starting workers" in self.log and super().ready()
