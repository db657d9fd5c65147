"""An OTLP receiver made of grpcio and opentelemetry-proto. It prints each request as a line of JSON.

gRPC is on 4317 and HTTP on 4318, and with TLS on 5317 and 5318. While the file `refuse` exists it
refuses every request, and while `stall` exists it answers none. While `busy` exists it asks for a
delay of 3 s, and notes when in `throttled`.
"""

import http.server, json, os, ssl, sys, threading, time
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.any_pb2 import Any
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace

SIGNALS = {
    "traces": (trace.ExportTraceServiceRequest, trace.DESCRIPTOR),
    "metrics": (metrics.ExportMetricsServiceRequest, metrics.DESCRIPTOR),
    "logs": (logs.ExportLogsServiceRequest, logs.DESCRIPTOR),
}
printing = threading.Lock()


def take(signal, body, transport, key):
    while os.path.exists("stall"):
        time.sleep(0.05)
    if os.path.exists("refuse"):
        return False
    request = MessageToDict(SIGNALS[signal][0].FromString(body))
    with printing:
        print(json.dumps({"transport": transport, "key": key, **request}), flush=True)
    return True


def is_busy(signal):
    if not os.path.exists("busy"):
        return False
    with open("throttled", "a") as file:
        print(signal, time.monotonic(), file=file)
    return True


def retry_info():
    """A google.rpc.Status of RESOURCE_EXHAUSTED, with a RetryInfo of 3 s."""
    info = Any(type_url="type.googleapis.com/google.rpc.RetryInfo", value=b"\x0a\x02\x08\x03")
    detail = info.SerializeToString()
    return b"\x08\x08\x1a" + bytes([len(detail)]) + detail


def grpc_service(signal):
    def export(body, context):
        transport = "grpcs" if context.auth_context().get("ssl_session_reused") else "grpc"
        if is_busy(signal):
            context.set_trailing_metadata([("grpc-status-details-bin", retry_info())])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "busy")
        if not take(signal, body, transport, dict(context.invocation_metadata()).get("key")):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "who is this?")
        return b""

    [service] = SIGNALS[signal][1].services_by_name.values()
    methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
    return grpc.method_handlers_generic_handler(service.full_name, methods)


class Http(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        assert self.headers["content-type"] == "application/x-protobuf"
        body = self.rfile.read(int(self.headers["content-length"]))
        transport = "https" if isinstance(self.connection, ssl.SSLSocket) else "http"
        signal = self.path.removeprefix("/v1/")
        if is_busy(signal):
            self.send_response(429)
            self.send_header("retry-after", "3")
        else:
            self.send_response(200 if take(signal, body, transport, self.headers["key"]) else 401)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


sys.stderr = open("collector.errors", "w")
server = grpc.server(ThreadPoolExecutor(8), [grpc_service(signal) for signal in SIGNALS])
server.add_insecure_port("[::]:4317")
identity = [open(name, "rb").read() for name in ("key.pem", "certificate.pem")]
server.add_secure_port("[::]:5317", grpc.ssl_server_credentials([identity]))
server.start()

plain, secure = (http.server.ThreadingHTTPServer(("", port), Http) for port in (4318, 5318))
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("certificate.pem", "key.pem")
secure.socket = tls.wrap_socket(secure.socket, server_side=True)
threading.Thread(target=plain.serve_forever).start()
secure.serve_forever()
