"""The tables as the newest migration leaves them."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Date,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    false,
    text,
)

from adapter_commons.catalog.tallies import Measure, Sums

metadata = MetaData()


def _index(name: str, *columns: str, by_prefix: bool = False, needs: str | None = None) -> Index:
    """`by_prefix` is for `prefixes.py`. It leaves out the rows whose column `needs` is null."""
    where = text(f"{needs} IS NOT NULL") if needs else None
    ops = {columns[0]: "text_pattern_ops"} if by_prefix else {}
    return Index(name, *columns, sqlite_where=where, postgresql_where=where, postgresql_ops=ops)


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
    # The version that was current when the name was hidden, or `STAGED` if none was. It counts
    # only while `current_version` is null.
    Column("hidden_version", Integer),
    # See `Release` and `Entry.edition`.
    Column("release", JSON),
    Column("edition", BigInteger),
    # The prefix of the scoped key that removed it.
    Column("removed_by", String),
    _index("ix_names_hidden", "name", by_prefix=True, needs="hidden_version"),
    _index("ix_names_removed", "removed_by", "revision", needs="removed_by"),
)

# See `removals.py`.
forgotten = Table(
    "forgotten",
    metadata,
    Column("prefix", String, primary_key=True),
    Column("last_version", BigInteger, nullable=False),
    Column("revision", BigInteger, nullable=False),
)

# See `purges.py`.
purges = Table(
    "purges",
    metadata,
    Column("prefix_hash", String, primary_key=True),
    Column("last_version", BigInteger, nullable=False),
    Column("revision", BigInteger, nullable=False, index=True),
    # The digests whose files may not be deleted yet.
    Column("pending", JSON, nullable=False),
)

# The index of the versions that have parts serves only a query with these very words. They
# are an equality, since PostgreSQL would expect `!= '[]'` of nearly all rows, and read them all.
HAS_PARTS = text("substr(CAST(parts AS VARCHAR), 2, 1) = '{'")

versions = Table(
    "adapter_versions",
    metadata,
    Column("name", String, ForeignKey("names.name"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("digest", String, nullable=False),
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
    # See `Version.replaced`.
    Column("replaced", Integer),
    # See `rows.py`.
    Column("traits", JSON),
    Column("labels", JSON),
    Column("source", String),
    Column("added_by", String),
    Column("comparison", JSON),
    # See `Version`.
    Column("mark", String),
    Column("is_sealed", Boolean, nullable=False, server_default=false()),
    _index("ix_versions_digest", "digest"),
    Index("ix_versions_with_parts", "number", sqlite_where=HAS_PARTS, postgresql_where=HAS_PARTS),
    _index("ix_versions_sizes", "name", "size_bytes", by_prefix=True),
)

# See `drafts.py`.
drafts = Table(
    "drafts",
    metadata,
    Column("prefix", String, primary_key=True),
    Column("mark", String, primary_key=True),
    # The one that it was sent for.
    Column("name", String, nullable=False),
    # With the fields of a row of `versions`.
    Column("adapter", JSON, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("source", String, nullable=False),
    Column("created_at", BigInteger, nullable=False),
)

draft_parts = Table(
    "draft_parts",
    metadata,
    Column("prefix", String, primary_key=True),
    Column("mark", String, primary_key=True),
    Column("digest", String, primary_key=True, index=True),
)

# One row: the id in the marker file of the bucket that has this catalog's files; see
# `shared/pairing.py`.
bucket = Table("bucket", metadata, Column("store_id", String, primary_key=True))

# The adapters in that bucket; see `copies.py`.
copies = Table(
    "copies",
    metadata,
    Column("key", String, primary_key=True),
    Column("digest", String, nullable=False, index=True),
    Column("state", String, nullable=False),
    # When to look whether it is still needed, by the database's clock. Null if a version has it.
    Column("keep_until", BigInteger, index=True),
)

# Writers take turns, so the ids are in the order of the commits.
events = Table(
    "events",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("time", BigInteger, nullable=False),
    Column("actor", String, nullable=False),
    Column("action", String, nullable=False),
    Column("name", String, nullable=False),
    Column("before", JSON),
    Column("after", JSON),
    # The prefix of the scoped key that made the change, and the size of all its events so far.
    Column("tenant", String),
    Column("tenant_bytes", BigInteger),
    _index("ix_events_name", "name", "id", by_prefix=True),
    _index("ix_events_tenant", "tenant", "tenant_bytes", needs="tenant"),
)

# A revoked key keeps its row, so that revoking the last one does not open the server.
keys = Table(
    "keys",
    metadata,
    Column("hash", String, primary_key=True),
    Column("name", String, nullable=False, index=True),
    # The fields of `Key`.
    Column("terms", JSON, nullable=False),
    Column("revision", BigInteger, nullable=False, index=True),
    Column("last_used_at", BigInteger),
)

# See `admin_keys.py`.
admin_keys = Table(
    "admin_keys",
    metadata,
    Column("hash", String, primary_key=True),
    Column("family", String, nullable=False),
    Column("expires_at", BigInteger),
    Column("revision", BigInteger, nullable=False),
)

quotas = Table(
    "quotas",
    metadata,
    Column("prefix", String, primary_key=True),
    # The fields of `TenantQuota`.
    Column("terms", JSON, nullable=False),
    Column("revision", BigInteger, nullable=False),
)

# Each run of a server writes its own totals, so a write that is repeated counts nothing twice.
usage = Table(
    "usage",
    metadata,
    Column("day", Date, primary_key=True),
    Column("key", String, primary_key=True),
    Column("prefix", String, primary_key=True),
    Column("model", String, primary_key=True),
    Column("writer", String, primary_key=True),
    Column("requests", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
    _index("ix_usage_prefix", "prefix", by_prefix=True),
)

SUMS = [f"{measure}_{part}" for measure in Measure for part in Sums._fields]


def _of_sums(name: str, *keys: str) -> Table:
    return Table(
        name,
        metadata,
        Column("name", String, primary_key=True),
        Column("version", Integer, primary_key=True),
        *(Column(key, BigInteger, primary_key=True) for key in keys),
        *(Column(column, Double, nullable=False) for column in SUMS),
    )


# Of each name's last splits. The row of split 0 has all the feedback on a version.
tallies = _of_sums("tallies", "split", "user_group")
timeline = _of_sums("timeline", "minute")
Index("ix_timeline_minute", timeline.c.minute)

# The replies that have had their feedback, for as long as they could get more.
ratings = Table(
    "ratings",
    metadata,
    Column("reply", String, primary_key=True),
    Column("score", Double, nullable=False),
    Column("minute", BigInteger, nullable=False, index=True),
)

secrets = Table(
    "secrets",
    metadata,
    Column("name", String, primary_key=True),
    Column("value", String, nullable=False),
)

# See `roster.py`.
replicas = Table(
    "replicas",
    metadata,
    Column("id", String, primary_key=True),
    Column("seen_at", BigInteger, nullable=False),
    Column("report", JSON, nullable=False),
)

# A row for each start whose base weights were not those of the start before it.
base_weights = Table(
    "base_weights",
    metadata,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("fingerprint", String, nullable=False),
)

# See `verdicts.py`.
verdicts = Table(
    "verdicts",
    metadata,
    Column("key", String, primary_key=True),
    Column("verdict", String, nullable=False),
)
