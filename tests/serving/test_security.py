import pytest

from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.serving.security import check_token
from tests.serving.helpers import ALARM_SCAN, TOKEN


def list_operations(client):
    """Every documented route, so that a new one is covered too."""
    paths = client.get("/openapi.json").json()["paths"]
    operations = [(method, path.format(scan_id=1)) for path, methods in paths.items() for method in methods]
    assert len(operations) >= 12
    return operations


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "scanner.example", "localhost.example"])
def test_other_addresses_need_a_token(host):
    with pytest.raises(InputError, match="needs a token"):
        check_token(None, host)
    check_token(TOKEN, host)


@pytest.mark.parametrize("token", ["", "abc123", "sixteen characters and spaces", "é" * 20])
def test_weak_or_unsendable_token_is_refused_without_echo(token):
    with pytest.raises(InputError) as error:
        check_token(token, "127.0.0.1")
    assert str(error.value) == "the token must be at least 16 printable ASCII characters, with no spaces"


def test_token_guards_every_route_with_data(start_service):
    client = start_service(token=TOKEN)
    for method, path in list_operations(client):
        for authorization in (b"", b"Bearer", f"Bearer {TOKEN}x".encode(), TOKEN.encode(), b"Bearer \xff"):
            response = client.request(method, f"{path}?token={TOKEN}", headers={"Authorization": authorization})
            assert response.status_code == (200 if path == "/healthz" else 401), (method, path)
    assert [client.get(path).status_code for path in ("/", "/docs", "/static/page.js")] == [200] * 3
    assert client.get("/static/%2e%2e/v1/scans").status_code == 404
    client.headers.update({"Authorization": f"Bearer {TOKEN}", "Host": "scanner.example:8000"})
    assert client.list_scans() == []
    assert client.post_scan(ALARM_SCAN).status_code == 200


def test_other_origins_and_rebound_names_are_refused_on_every_route(client):
    client.post_scan(ALARM_SCAN)
    before = client.list_scans()
    foreign_headers = [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{client.port + 1}"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"},
        {"Host": f"other.example:{client.port}", "Origin": f"http://other.example:{client.port}"},
        {"Host": "127.0.0.1.other.example"},
    ]
    for method, path in [*list_operations(client), ("options", "/v1/detect")]:
        for headers in foreign_headers:
            response = client.request(method, path, headers=headers, json={"review": "dismissed"})
            assert response.status_code == 403, (method, path, headers)
            assert "access-control-allow-origin" not in response.headers
    assert client.list_scans() == before
    for host in ("localhost:9000", "LOCALHOST", "[::1]:8000", "127.0.0.1"):
        assert client.get("/v1/scans", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200
    assert client.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}).status_code == 200


def test_paths_cannot_leave_the_static_directory(client):
    for path in ("/static/%2e%2e/store.py", "/static/..%2fstore.py", "/v1/scans/..%2fscans.sqlite/image"):
        assert client.get(path).status_code == 404
