"""The home's tables. A change to them needs a migration."""

from sqlalchemy import BigInteger, Column, Double, Integer, MetaData, String, Table, Text

METADATA = MetaData()
_Serial = BigInteger().with_variant(Integer, "sqlite")

# Texts from clients are kept as JSON, since PostgreSQL refuses a NUL.
TASKS = Table("tasks", METADATA, Column("name", String(80), primary_key=True), Column("life", Text, nullable=False))
LEDGER = Table(
    "ledger",
    METADATA,
    Column("task", String(80), primary_key=True),
    Column("hour", Integer, primary_key=True),  # since 1970
    Column("figure", String(40), primary_key=True),
    Column("value", Double, nullable=False),
)
RECENT = Table(  # the ledger's latest figures again, by the minute
    "recent",
    METADATA,
    Column("task", String(80), primary_key=True),
    Column("minute", Integer, primary_key=True),
    Column("figure", String(40), primary_key=True),
    Column("value", Double, nullable=False),
)
RESPONSES = Table(  # those that no provider knows, for a follow-up that reaches another replica
    "responses",
    METADATA,
    Column("id", String(64), primary_key=True),
    Column("time", Double, nullable=False, index=True),
    Column("size", Integer, nullable=False),
    Column("content", Text, nullable=False),
)
INBOX = Table(  # rows on their way from a replica to their task's recording
    "inbox",
    METADATA,
    Column("id", _Serial, primary_key=True),
    Column("task", String(80), nullable=False, index=True),
    Column("time", Double, nullable=False),
    Column("row", Text, nullable=False),
)
EVENTS = Table(
    "events",
    METADATA,
    Column("id", _Serial, primary_key=True),
    Column("task", String(80), nullable=False, index=True),
    Column("time", Double, nullable=False),
    Column("kind", String(40), nullable=False),
    Column("reason", Text, nullable=False),
    Column("cascade", String(64)),
)
DISAGREEMENTS = Table(
    "disagreements",
    METADATA,
    Column("id", _Serial, primary_key=True),
    Column("task", String(80), nullable=False, index=True),
    Column("time", Double, nullable=False),
    Column("texts", Text, nullable=False),
)
REPLICAS = Table(
    "replicas",
    METADATA,
    Column("id", String(32), primary_key=True),
    Column("started", Double, nullable=False),
    Column("seen", Double, nullable=False),
    Column("batch", BigInteger, nullable=False),  # the last that it has written
)
