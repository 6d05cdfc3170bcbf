"""The tables as the newest migration leaves them."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    ForeignKey,
    Integer,
    MetaData,
    String,
    Table,
)

metadata = MetaData()

# A removed name keeps its row, so that `name@3` never comes to mean other weights.
names = Table(
    "names",
    metadata,
    Column("name", String, primary_key=True),
    Column("current_version", Integer),
    Column("last_version", Integer, nullable=False),
    Column("owner", String, nullable=False),
    # A hash of the files that a flag or a watched folder last gave for this name. The digest would
    # not do: it changes with the readers, and an upgrade would then pass for new content.
    Column("fingerprint", String),
    # Orders all changes to the catalog, so that a server reads only what is new to it.
    Column("revision", BigInteger, nullable=False, index=True),
)

versions = Table(
    "versions",
    metadata,
    Column("name", String, ForeignKey("names.name"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("digest", String, nullable=False, index=True),
    Column("kind", String, nullable=False),
    Column("peft_type", String, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("virtual_tokens", Integer, nullable=False),
    Column("rank", Integer, nullable=False),
    Column("warnings", JSON, nullable=False),
    Column("origin", String, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("has_chat_template", Boolean, nullable=False),
    Column("made_from", String),
    # Its adapters, if several, each with the fields of a row. They outlive their own names.
    Column("parts", JSON, nullable=False),
)
