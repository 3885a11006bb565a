"""Keys for the page's links and images, which can send no header. A cookie would go to every port of the host."""

import hmac
import re
import time

LIFETIME = 600  # seconds. An open page renews its key.
LINKED = re.compile(r"/api/jobs/(\w+)/(?:download|report|log|files/.+)", re.ASCII)


def link_key(token: str, job_id: str) -> str:
    """A signed key that lets its holder read this job's results for `LIFETIME` seconds."""
    return _signed(token, job_id, int(time.time()) + LIFETIME)


def opens(key: str, path: str, token: str) -> bool:
    """Whether `key` is valid, has not expired, and is for the job that `path` belongs to."""
    linked, parts = LINKED.fullmatch(path), re.fullmatch(r"([0-9]{1,12})\.[0-9a-f]+", key)
    if not (linked and parts) or int(parts[1]) < time.time():
        return False
    return hmac.compare_digest(key, _signed(token, linked[1], int(parts[1])))


def _signed(token: str, job_id: str, expiry: int) -> str:
    return f"{expiry}.{hmac.digest(token.encode(), f'{job_id} {expiry}'.encode(), 'sha256').hex()}"
