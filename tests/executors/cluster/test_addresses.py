"""Bad addresses are rejected before Ray is imported, so these need no cluster."""

import socket
import threading

import pytest

from tunecli.executors.cluster import connect, connection
from tunecli.model.errors import TuneError


@pytest.fixture(autouse=True)
def _forbid_ray_import(monkeypatch):
    monkeypatch.setattr(connection, "import_extra", lambda *_: pytest.fail("Ray was imported"))


@pytest.fixture
def port():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield port


def get_address(port):
    return "{}:{}".format(*port.getsockname())


@pytest.mark.parametrize("scheme", ["", "ray://"])
def test_connect_rejects_closed_port(port, scheme):
    with pytest.raises(TuneError, match=r"no Ray cluster answers at .*Connection refused"):
        connect(scheme + get_address(port))


def test_connect_times_out_on_silent_port(port, monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_TIMEOUT_S", 0.05)
    port.listen()
    with pytest.raises(TuneError, match=r"no Ray cluster answers at .*silent"):
        connect(get_address(port))


def test_connect_rejects_http_server(port):
    def send_response():
        with port.accept()[0] as client:
            client.recv(1000)
            client.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n")

    port.listen()
    server = threading.Thread(target=send_response)
    server.start()
    with pytest.raises(TuneError, match="some other server"):
        connect(get_address(port))
    server.join()


@pytest.mark.parametrize(
    "address",
    ["", "local", "127.0.0.1", "127.0.0.1:x", ":6379", "127.0.0.1:99999", "http://127.0.0.1:9"],
)
def test_connect_rejects_invalid_address(address):
    with pytest.raises(TuneError, match=r"is not the address of a Ray cluster.*HOST:PORT"):
        connect(address)


def test_run_rejects_empty_address(project):
    project.write("spec.yaml", "command: 'true'")
    stderr = project.run_cli("run", "spec.yaml", "--ray-address", "", status=2).stderr
    assert "is not the address of a Ray cluster" in stderr
    assert not project.list_trial_directories()
