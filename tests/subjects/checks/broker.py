"""A Kafka broker that only logs clients in and gives metadata. librdkafka is held against it too.

Port 9093 wants SASL, and 9094 wants TLS as well. The one user is `a,b=c`, with `s3cret`.
"""

import base64
import hashlib
import hmac
import io
import socketserver
import ssl
import struct
import threading
import time

PASSWORD = b"s3cret"
# Kafka's own is 0.1 s, which is too short a timeout for a test on a busy machine.
DELAY_OF_REFUSALS = 3
LEADERS = {b"orders": [1, 1, 1], b"stuck": [1, -1, -1]}
HASHES = {b"SCRAM-SHA-256": "sha256", b"SCRAM-SHA-512": "sha512"}
VERSIONS = {3: (4, 4), 17: (0, 1), 18: (0, 0), 36: (0, 0)}
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
TLS.load_cert_chain("good.pem", "key.pem")


def string(text):
    return struct.pack(">h", len(text)) + text


def array(items):
    return struct.pack(">i", len(items)) + b"".join(items)


def number(stream, form):
    return struct.unpack(form, stream.read(struct.calcsize(form)))[0]


def plain():
    message = yield
    yield b"" if message == b"\0a,b=c\0" + PASSWORD else None


def scram(name):
    bare = (yield).removeprefix(b"n,,")
    fields = dict(field.split(b"=", 1) for field in bare.split(b","))
    challenge = b"r=" + fields[b"r"] + b"more,s=" + base64.b64encode(b"salt") + b",i=4096"
    final, proof = (yield challenge).split(b",p=")
    transcript = b",".join([bare, challenge, final])
    salted = hashlib.pbkdf2_hmac(name, PASSWORD, b"salt", 4096)
    key = hmac.digest(salted, b"Client Key", name)
    signature = hmac.digest(hashlib.new(name, key).digest(), transcript, name)
    is_right = base64.b64decode(proof) == bytes(a ^ b for a, b in zip(key, signature))
    own = hmac.digest(hmac.digest(salted, b"Server Key", name), transcript, name)
    yield b"v=" + base64.b64encode(own) if is_right and fields[b"n"] == b"a=2Cb=3Dc" else None


def topic(name):
    partitions = [
        struct.pack(">hii", 5 * (leader < 0), index, leader) + array([]) + array([])
        for index, leader in enumerate(LEADERS.get(name, []))
    ]
    return struct.pack(">h", 0 if partitions else 3) + string(name) + b"\0" + array(partitions)


class Broker(socketserver.StreamRequestHandler):
    def setup(self):
        self.port = self.server.server_address[1]
        if self.port == 9094:
            self.request = TLS.wrap_socket(self.request, server_side=True)
        self.is_logged_in = False
        super().setup()

    def handle(self):
        while length := self.rfile.read(4):
            request = io.BytesIO(self.rfile.read(int.from_bytes(length)))
            key, version, id = struct.unpack(">hhi", request.read(8))
            request.read(number(request, ">h"))
            if key == 3 and not self.is_logged_in:
                return
            answer = {3: self.metadata, 17: self.handshake, 18: self.versions, 36: self.log_in}
            body = answer[key](request, version)
            self.wfile.write(struct.pack(">ii", len(body) + 4, id) + body)

    def versions(self, _, version):
        ranges = [struct.pack(">hhh", key, *range) for key, range in VERSIONS.items()]
        return struct.pack(">h", 35 * (version > 0)) + array(ranges)

    def handshake(self, request, _):
        name = request.read(number(request, ">h"))
        offered = [*HASHES] + [b"PLAIN"] * (self.port == 9094)
        self.exchange = scram(HASHES[name]) if name in HASHES else plain()
        next(self.exchange)
        return struct.pack(">h", 33 * (name not in offered)) + array([*map(string, offered)])

    def log_in(self, request, _):
        reply = self.exchange.send(request.read(number(request, ">i")))
        if reply is None:
            time.sleep(DELAY_OF_REFUSALS)
            return struct.pack(">h", 58) + string(b"invalid credentials") + struct.pack(">i", 0)
        self.is_logged_in = not reply.startswith(b"r=")
        return struct.pack(">hhi", 0, -1, len(reply)) + reply

    def metadata(self, request, _):
        count = number(request, ">i")
        names = [request.read(number(request, ">h")) for _ in range(count)]
        if request.read(1) != b"\0":
            print("asked to create", names, flush=True)
        broker = struct.pack(">i", 1) + string(b"127.0.0.1") + struct.pack(">ih", self.port, -1)
        head = struct.pack(">i", 0) + array([broker]) + string(b"lab") + struct.pack(">i", 1)
        return head + array([*map(topic, LEADERS if count < 0 else names)])


for port in [9093, 9094]:
    server = socketserver.ThreadingTCPServer(("", port), Broker)
    threading.Thread(target=server.serve_forever).start()
print("listening", flush=True)
