"""Every setting with its default. `santi.toml` has one table for each section here."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]
Price = Annotated[float, Meta(ge=0, le=1e6)]
Seed = Annotated[
    str,
    Meta(pattern="^[A-Za-z0-9_-]{43}$", description="32 bytes as unpadded base64url"),
]
# Variables for a child process. Their `env://` references are resolved when it is started.
Variables = Annotated[dict[str, str], Meta(title="variables")]
# Fields of `Settings` that the loader computes. The file cannot set them.
DERIVED_FIELDS = ("home", "origin")


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Prices(Section, frozen=True, kw_only=True):
    """USD per million tokens. `cached` and `cache_write` default to `input`."""

    input: Price
    output: Price
    cached: Price | None = None
    cache_write: Price | None = None


class Profile(Section, frozen=True, kw_only=True):
    """`[providers.NAME]`: the endpoint, credentials and limits of one model."""

    kind: str
    model: str = ""
    api_key: str | None = None
    base_url: str | None = None
    # The context budget: the model's window, and an optional limit on a request's size.
    context_tokens: Count = 128_000
    bytes: Count | None = None
    reasoning_effort: str | None = None
    summary: str | None = None
    thinking: str | None = None
    max_output_tokens: Count | None = None
    max_tokens: Count | None = None
    replay_reasoning: bool = False
    # Repair histories for strict chat templates from the start, instead of after a rejection.
    strict_history: bool = False
    # Profiles to try, in order, once this one's `attempts` are exhausted.
    fallback: tuple[str, ...] = ()
    attempts: Count = 5
    backoff_seconds: Seconds = 0.5
    first_token_seconds: Seconds = 180
    progress_seconds: Seconds = 120
    total_seconds: Seconds = 1800
    prices: Prices | None = None
    # Added to every request, and overriding the adapter's own headers and fields.
    headers: dict[str, str] = {}
    extra_body: dict[str, Any] = {}
    # The vendor whose prompt cache fields the server accepts. By default `base_url` decides.
    cache_hints: Literal["openai", "openrouter", "none"] | None = None
    # Settings specific to one kind.
    options: dict[str, Any] = {}


class Paths(Section, frozen=True, kw_only=True):
    """All paths are absolute after loading."""

    database: Path
    runtime_root: Path
    execution_root: Path

    @property
    def sudo(self) -> Path:
        return self.runtime_root / "sudo"


class Listen(Section, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 43307
    require_key: bool = False


class Server(Section, frozen=True, kw_only=True):
    grace: Annotated[float, Meta(ge=0)] = 30
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    resume_after_host_crash: bool = False


class Turns(Section, frozen=True, kw_only=True):
    provider_calls: Count = 128
    max_rounds: Count = 200
    max_repeats: Annotated[int, Meta(ge=2)] = 5
    auto_compact: bool = True


class Shell(Section, frozen=True, kw_only=True):
    timeout_seconds: Seconds = 120
    max_timeout_seconds: Seconds = 3600
    output_bytes: Annotated[int, Meta(ge=256)] = 16_384


class Jobs(Section, frozen=True, kw_only=True):
    acknowledged_retention_seconds: Annotated[float, Meta(ge=0)] = 604_800


class Retention(Section, frozen=True, kw_only=True):
    """0 disables expiry."""

    output_seconds: Annotated[float, Meta(ge=0)] = 2_592_000
    resolved_incident_seconds: Annotated[float, Meta(ge=0)] = 7_776_000


class Backup(Section, frozen=True, kw_only=True):
    directory: Path
    interval_seconds: Annotated[float, Meta(ge=1)] = 86_400
    keep: Count = 7


class Mail(Section, frozen=True, kw_only=True):
    max_hops: Count = 300
    max_wakes: Count = 1200
    wake_window_seconds: Seconds = 3600


class Agents(Section, frozen=True, kw_only=True):
    """The counts are of working children; a finished one is not counted."""

    max_depth: Annotated[int, Meta(ge=0, le=32)] = 3
    max_children: Count = 64
    max_descendants: Count = 256
    souls: tuple[str, ...] = ()  # The souls, besides its owner's, that a child may use.


class Capability(Section, frozen=True, kw_only=True):
    issuer: str
    audience: str
    key_id: str
    private_key: Seed
    ttl_seconds: Annotated[int, Meta(ge=1, le=300)] = 120


class GitHub(Section, frozen=True, kw_only=True):
    login: str | None = None
    allow: tuple[str, ...] = ()


class Webhooks(Section, frozen=True, kw_only=True):
    github: GitHub = GitHub()


class Alerts(Section, frozen=True, kw_only=True):
    url: str | None = None


class McpServer(Section, frozen=True, kw_only=True):
    """`[mcp.NAME]`: a child process, or a URL."""

    command: str | None = None
    args: tuple[str, ...] = ()
    environment: Variables = {}
    url: str | None = None
    headers: dict[str, str] = {}
    souls: tuple[str, ...] = ("soul_default",)
    timeout_seconds: Seconds = 120
    wait_seconds: Seconds = 5


class Origin(Section, frozen=True, kw_only=True):
    """Metadata from loading, used for error messages and secret masking."""

    file: Path = Path("santi.toml")
    # By profile, then by key: the unset variable that an `env://` reference names.
    unset: dict[str, dict[str, str]] = {}
    # The variables referenced by `env://` in `[mcp]` or a profile's `headers`: all are secrets.
    secret_references: tuple[str, ...] = ()
    # The credentials in the loaded `.env`, whether or not a setting uses them.
    dotenv_credentials: tuple[str, ...] = ()


class Settings(Section, frozen=True, kw_only=True):
    """The complete configuration. Only variables and MCP headers still contain `env://`."""

    home: Path
    origin: Origin = Origin()
    paths: Paths
    provider: str = "openai"
    providers: dict[str, Profile] = {}
    listen: Listen = Listen()
    server: Server = Server()
    turns: Turns = Turns()
    shell: Shell = Shell()
    jobs: Jobs = Jobs()
    retention: Retention = Retention()
    backup: Backup | None = None
    mail: Mail = Mail()
    agents: Agents = Agents()
    capability: Capability | None = None
    webhooks: Webhooks = Webhooks()
    alerts: Alerts = Alerts()
    mcp: dict[str, McpServer] = {}
    environment: Variables = {}
