"""HTTP servers whose answer depends on the details of a request, or that answer oddly.

They are on port 80, on 81 for IPv6 alone, and with TLS on 443.
"""

import socket, socketserver, ssl, threading

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n"
ODD = {
    "/chunked": CHUNKED + b"0\r\n\r\n",
    "/stalls": CHUNKED,
    "/chunks-cut": CHUNKED,
    "/cut": OK + b"Content-Length: 9\r\n\r\nok",
    "/closes": b"HTTP/1.0 200 OK\r\n\r\nok",
    "/early": b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK + b"Content-Length: 0\r\n\r\n",
    "/binary": OK + b"Content-Length: 2\r\n\r\n\xff\0",
    "/bare": b"ok\n",
    "/nothing": b"",
    "/silent": b"",
}


def status(method, path, headers):
    if path[1:].isdigit():
        return int(path[1:])
    is_right = {
        "/": True,
        "/a/b?c=%20&d=e": True,
        "/host": headers.get("host") == ["web.example"],
        "/own-host": headers.get("host") == ["127.0.0.1"],
        "/curl": headers.get("user-agent", [""])[0].startswith("curl/"),
        "/agent": headers.get("user-agent") == ["-probe 1"],
        "/accept": headers.get("accept") == ["*/*"],
        "/twice": headers.get("x") == ["1", "2"],
        "/head": method == "HEAD",
        "/length": "content-length" in headers,
    }
    return 200 if is_right.get(path) and method.isupper() else 404


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        method, path, _ = self.rfile.readline().decode().split()
        headers = {}
        while line := self.rfile.readline().decode().strip():
            name, value = line.split(":", 1)
            headers.setdefault(name.lower(), []).append(value.strip())
        if path in ODD:
            self.wfile.write(ODD[path])
        else:
            code = status(method, path, headers)
            body = b"" if method == "HEAD" or code in (204, 304) else b"ok"
            self.wfile.write(b"HTTP/1.1 %d X\r\nLocation: /503\r\nContent-Length: 2\r\n\r\n%s" % (code, body))
        if path in ("/stalls", "/silent"):
            self.rfile.read()


class Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6
    request_queue_size = 128


servers = [Server(address, Handler) for address in [("::", 80), ("::1", 81), ("::", 443)]]
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("cert.pem", "key.pem")
servers[2].socket = tls.wrap_socket(servers[2].socket, server_side=True, do_handshake_on_connect=False)
for server in servers:
    threading.Thread(target=server.serve_forever).start()
