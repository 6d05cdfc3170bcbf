"""Finds a tenant's rows through an index, so that their cost does not depend on other tenants'."""

from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, Select, Subquery, true


def is_under(db: Connection, column: Column[str], prefix: str) -> ColumnElement[bool]:
    """Names are ASCII. The column needs an index with `text_pattern_ops` for PostgreSQL."""
    if not prefix:
        return true()
    # PostgreSQL's plain operators follow its collation, in which a prefix is no range.
    at_least, below = (">=", "<") if db.dialect.name == "sqlite" else ("~>=~", "~<~")
    return column.bool_op(at_least)(prefix) & column.bool_op(below)(prefix + "\x7f")


def own_rows(db: Connection, query: Select[Any], column: Column[str], prefix: str) -> Subquery:
    """The rows of `query` under the prefix, for a query that filters or sorts them further.

    Both planners would rather walk all tenants' rows in the outer query's order. An offset keeps
    them from merging the two queries.
    """
    return (query.where(is_under(db, column, prefix)).offset(0) if prefix else query).subquery()
