"""Sample scans, and a client for a running service."""

import io
import time
from pathlib import Path

import httpx
from PIL import Image, ImageOps

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/version2"
MARKUP = "<script>window.injected=1</script><img src=x onerror=window.injected=1>"
TOKEN = "correct-horse-battery-staple"
TIMEOUT = 120  # seconds; reached only when a test fails


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


ALARM_SCAN = (STORED_DIRECTORY / "scan.png").read_bytes()
ALARM_IMAGE = Image.open(io.BytesIO(ALARM_SCAN)).convert("RGB")
CLEAR_SCAN = encode_image(ImageOps.expand(Image.new("RGB", (130, 100), (250, 215, 160)), 14, "white"))  # an empty box
BROKEN_SCAN = ALARM_SCAN[: len(ALARM_SCAN) // 2]


def wait_until(get_value):
    """Poll until `get_value` returns a true value, and return it."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := get_value()):
        assert time.monotonic() < deadline, "the condition did not become true"
        time.sleep(0.05)
    return value


class Client(httpx.Client):
    def __init__(self, port):
        # The service speaks plain HTTP, and loading the certificate store would be most of a test's time.
        super().__init__(base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT, trust_env=False, verify=False)
        self.port = port

    def post_scan(self, content, file_name="scan.png"):
        return self.post("/v1/detect", content=content, params={"file_name": file_name})

    def put_review(self, scan_id, review):
        return self.put(f"/v1/scans/{scan_id}/review", json={"review": review})

    def list_scans(self, **query):
        return self.get("/v1/scans", params={"limit": 10_000, **query}).raise_for_status().json()["scans"]

    def list_verdicts(self):
        return sorted((scan["file_name"], scan["verdict"]) for scan in self.list_scans())

    def get_status(self):
        return self.get("/v1/status").raise_for_status().json()

    def wait_for_scans(self, count):
        """Wait until there are `count` records and the watcher has no file left to process."""
        wait_until(lambda: len(self.list_scans()) >= count and not self.get_status()["waiting_file_count"])
        return self.list_verdicts()
