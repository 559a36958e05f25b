"""Who is calling, and what they may do."""

from typing import Annotated

from msgspec import Meta, Struct

Limit = Annotated[int, Meta(ge=1, le=2**53)]
ModelName = Annotated[str, Meta(min_length=1, max_length=4096)]


class KeyTerms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None: no limit."""

    name: str
    admin: bool = False
    models: Annotated[list[ModelName], Meta(min_length=1, max_length=4096)] | None = None
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    concurrency: Limit | None = None
    expires_at: Annotated[float, Meta(ge=0, le=253_402_000_000)] | None = None  # Unix seconds, before the year 10000


class Key(KeyTerms, frozen=True, kw_only=True):
    id: str  # what it stores belongs to this, for a revoked key's name can be given again
    hint: str = ""  # its first characters
    created_at: float = 0
    revoked_at: float | None = None


# These two share an id: what was stored while the server had no key belongs to whoever runs it.
ANYONE = Key(id="", name="", admin=True)
OPERATOR = Key(id="", name="GATEWAY_API_KEY", admin=True)
