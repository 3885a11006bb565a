"""What the operator decides."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from trl_ext.errors import InputError
from trl_ext.options import POSITIVE, check_options, option


@dataclass
class ServerConfig:
    workspace: str = option("workspace", "The folder for uploads, jobs and the queue.")
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "0 takes a free one.", (lambda port: 0 <= port < 2**16, "from 0 to 65535"))
    allowed_hosts: list[str] = option([], "The names by which users reach it, besides localhost and `host`.")
    endpoints: dict[str, str | None] | None = option(
        None, """The URLs that jobs may call, each with its key's variable or null: {"https://...": "MY_KEY"}."""
    )
    max_upload_mb: float = option(1000.0, "The largest request.", POSITIVE)
    parallel_jobs: int = option(1, "Jobs that run at once.", POSITIVE)
    processes: int = option(1, "For each training job: one for each GPU.", POSITIVE)
    stop_seconds: float = option(120.0, "How long a job may take to save, before it is killed.", POSITIVE)

    def __post_init__(self) -> None:
        check_options(self)
        if not isinstance(self.endpoints or {}, dict):
            raise InputError("""Write `endpoints` as '{"http://localhost:8001/v1": null}'.""")
        if any("@" in urlsplit(url).netloc or urlsplit(url).query for url in self.endpoints or ()):
            raise InputError("Jobs save the URLs of `endpoints`, so none may hold a login or query. Give a variable.")
        if self.host in ("0.0.0.0", "::") and not self.allowed_hosts:
            raise InputError(f"To listen on {self.host}, give the name that users will type, in `--allowed_hosts`.")
