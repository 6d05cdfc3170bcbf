"""Alembic's entry point. `Catalog` runs it inside its own transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
