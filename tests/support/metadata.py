"""A stand-in, on loopback, for the metadata services of AWS, GCP and Azure."""

import contextlib
import email.utils
import http.server
import json
import threading
import time


class Metadata(http.server.ThreadingHTTPServer):
    """Set `fault` to "hang", or to a status to answer with."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.ends_at = None
        self.fault = None
        self.faulty_path = "/"  # or a longer prefix
        self.refusals = 0
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def options(self, cloud):
        """For Pods.start. The flag never goes without the address."""
        url = f"http://127.0.0.1:{self.server_port}"
        return {"flags": [f"--cloud-notices={cloud}"], "env": {"REKNIT_METADATA_URL": url}}

    def announce(self, seconds):
        self.ends_at = time.time() + seconds

    def withdraw(self):
        self.ends_at = None

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def answer(self, path):
        """None stands for 404."""
        ends_at = self.ends_at
        if path == "/latest/api/token":
            return "token"
        if path == "/latest/meta-data/spot/instance-action" and ends_at:
            when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(ends_at))
            return json.dumps({"action": "terminate", "time": when})
        if path == "/computeMetadata/v1/instance/preempted":
            return "TRUE" if ends_at else "FALSE"
        if path == "/metadata/instance/compute/name":
            return "machine"
        if path == "/metadata/scheduledevents":
            event = {"EventId": "1", "EventType": "Preempt", "Resources": ["machine"]}
            event["NotBefore"] = email.utils.formatdate(ends_at, usegmt=True)
            return json.dumps({"Events": [event] if ends_at else []})
        return None


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        fault = self.path.startswith(self.server.faulty_path) and self.server.fault
        self.server.refusals += bool(fault)
        if fault == "hang":
            self.server.closing.wait()
            return
        body = self.server.answer(self.path.partition("?")[0])
        with contextlib.suppress(ConnectionError):
            self.send_response(fault or (200 if body else 404))
            self.end_headers()
            self.wfile.write((body or "").encode())

    do_PUT = do_GET

    def log_message(self, *_):
        pass
