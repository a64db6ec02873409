"""moto's S3 server in a separate process, on loopback, and clients that can reach nothing else."""

import os
import socket
import subprocess
import sys

BUCKET = "bucket"
KEY_ID = "AKIA4TUNECLI7EXAMPLE"
SECRET = "q7Xw/2LmZk9+TestOnlyVb3nR8sYc1HdJ5eUa0Pg"

#: Each line of input is a port to listen on, or empty to stop listening. The objects persist.
_PROGRAM = """
import sys
from moto.server import ThreadedMotoServer
from werkzeug.serving import WSGIRequestHandler

def run_wsgi(self, run=WSGIRequestHandler.run_wsgi):
    # Keys with these names imitate servers that lack conditional writes.
    if "/ignores_conditions/" in self.path:
        del self.headers["If-None-Match"]
    if "/rejects_conditions/" in self.path and "If-None-Match" in self.headers:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return self.send_error(501)
    return run(self)

WSGIRequestHandler.run_wsgi = run_wsgi
for line in sys.stdin:
    if line.strip():
        server = ThreadedMotoServer("127.0.0.1", int(line), verbose=False)
        server.start()
    else:
        server.stop()
    print(flush=True)
"""


class S3Server:
    """A server with the bucket `BUCKET`. `directory` gets its log and is the clients' HOME."""

    def __init__(self, directory):
        self._directory = directory
        self._process = None
        self._client = None
        # Bound but never listening: it rejects connections, and reserves the port during outages.
        self._port_reservation = socket.socket()
        self._port_reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port_reservation.bind(("127.0.0.1", 0))
        self._port = self._port_reservation.getsockname()[1]
        self.log_path = directory / "s3.log"

    @property
    def env(self):
        """Variables with which a client contacts no other host for credentials or a region."""
        endpoint = f"http://127.0.0.1:{self._port}"
        return {
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "FSSPEC_S3_ENDPOINT_URL": endpoint,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "HOME": str(self._directory),
            "no_proxy": "*",
        }

    def start(self):
        is_new = self._process is None
        if is_new:
            with self.log_path.open("ab") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env={"PATH": os.environ["PATH"], **self.env},
                    text=True,
                )
        self._send_command(self._port)
        if is_new:
            self._get_client().create_bucket(Bucket=BUCKET)

    def stop(self):
        """Reject connections until `start`."""
        self._send_command("")

    def kill(self):
        """Kill the server's process. The next `start` has an empty bucket."""
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def close(self):
        self.kill()
        self._port_reservation.close()

    def list_keys(self, prefix=""):
        pages = self._get_client().get_paginator("list_objects_v2")
        pages = pages.paginate(Bucket=BUCKET, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

    def read_object(self, key):
        return self._get_client().get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def write_object(self, key, data):
        self._get_client().put_object(Bucket=BUCKET, Key=key, Body=data)

    def _send_command(self, line):
        print(line, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline(), self.log_path.read_text()

    def _get_client(self):
        if not self._client:
            import boto3
            from botocore.config import Config

            session = boto3.Session(KEY_ID, SECRET, region_name="us-east-1")
            config = Config(proxies={}, defaults_mode="legacy")
            endpoint = self.env["AWS_ENDPOINT_URL"]
            self._client = session.client("s3", endpoint_url=endpoint, config=config)
        return self._client
