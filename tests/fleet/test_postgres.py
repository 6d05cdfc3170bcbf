"""What the catalog does otherwise on PostgreSQL: a failover, and finding a tenant's rows."""

from types import SimpleNamespace

import psycopg
import pytest
import sqlalchemy

from adapter_commons.catalog import connections
from adapter_commons.catalog.connections import Postgres
from adapter_commons.catalog.database import Catalog
from adapter_commons.catalog.records import Origin
from adapter_commons.errors import OutageError
from adapter_commons.identity.keys import NewKey
from adapter_commons.shared.opening import open_shared_store
from tests.unit.test_tenants_apart import (
    assert_a_tenants_records_are_bounded,
    assert_usage_is_read_whole_while_a_writer_has_the_turn,
    crowd_the_catalog,
    read_all_of_b,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(postgres, s3):
    with open_shared_store(s3.new_prefix(), postgres.new_database(), "m", 5, None, 2**20) as folder:
        yield folder


@pytest.fixture
def database(postgres):
    catalog = Catalog(opened := Postgres(url := postgres.new_database()), 5)
    catalog.migrate(may_create=True, may_upgrade=True)
    yield SimpleNamespace(url=url, engine=opened.engine, catalog=catalog)
    catalog.close()


def test_connections_to_a_demoted_primary_are_dropped(database):
    with database.engine.connect() as one, database.engine.connect() as other:
        for pooled in (one, other):
            pooled.exec_driver_sql("SET default_transaction_read_only = on")
            pooled.commit()
    with pytest.raises(OutageError):
        database.catalog.keys.create(NewKey(name="k", prefix="a/"), "admin")
    for name in "klm":
        database.catalog.keys.create(NewKey(name=name, prefix="a/"), "admin")


def test_a_database_that_hangs_is_an_outage_and_its_connection_is_dropped(
    database, postgres, monkeypatch
):
    assert database.catalog.changes() == (0, {})
    with monkeypatch.context() as patch, postgres.frozen():
        patch.setattr(connections, "_DEADLINE_SECONDS", 0.5)
        with pytest.raises(OutageError, match="unavailable"):
            database.catalog.changes()
    assert database.catalog.changes() == (0, {})
    monkeypatch.setattr(connections, "_DEADLINE_SECONDS", 0.5)
    with database.catalog.database.transaction(long=True) as db:
        db.exec_driver_sql("SELECT pg_sleep(0.7)")


def test_no_connection_is_made_to_a_server_that_cannot_write(database):
    with psycopg.connect(database.url) as db:
        db.execute(f"ALTER DATABASE {db.info.dbname} SET default_transaction_read_only = on")
    database.engine.dispose()
    with pytest.raises(OutageError) as refusal:
        database.catalog.remove("a", Origin.FLAG)
    assert "session is read-only" in str(refusal.value.__cause__)


def test_a_tenants_events_and_removed_names_are_bounded(folder, monkeypatch):
    assert_a_tenants_records_are_bounded(folder, monkeypatch)


def test_usage_is_read_whole_while_a_writer_has_the_turn(folder):
    assert_usage_is_read_whole_while_a_writer_has_the_turn(folder)


def crowded_and_analysed(folder):
    """The engine of a catalog that is large enough for the planner to prefer an index."""
    crowd_the_catalog(folder, range(3000))
    engine = folder.catalog.database.engine
    with engine.begin() as db:
        db.exec_driver_sql("ANALYZE")
    return engine


def test_the_parts_of_versions_are_searched_through_their_index(folder):
    engine, plans = crowded_and_analysed(folder), []

    def explain(_connection, cursor, statement, parameters, *_):
        if "LIKE" in statement:
            plans.append(str(cursor.execute(f"EXPLAIN {statement}", parameters).fetchall()))

    sqlalchemy.event.listen(engine, "before_cursor_execute", explain)
    assert not folder.catalog.is_referenced("f" * 64)
    assert ["ix_versions_with_parts" in plan for plan in plans] == [True]


def test_a_tenants_reads_touch_only_its_own_rows(folder):
    engine, plans = crowded_and_analysed(folder), []

    def explain(_connection, cursor, statement, parameters, *_):
        if statement.startswith("SELECT") and "~>=~" in statement:
            cursor.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {statement}", parameters)
            plans.append(cursor.fetchone()[0][0]["Plan"])

    def most_rows(plan):
        rows = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
        return max([rows, *map(most_rows, plan.get("Plans", ()))])

    sqlalchemy.event.listen(engine, "before_cursor_execute", explain)
    read_all_of_b(folder.catalog)
    assert len(plans) == 6 and max(map(most_rows, plans)) <= 1
