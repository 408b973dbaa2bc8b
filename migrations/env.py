"""Alembic runs this file, on the connection that `upgrade` opened."""

from alembic import context

from cellsched.cellstate.store.database import SCHEMA

context.configure(context.config.attributes["connection"], version_table_schema=SCHEMA)
context.run_migrations()
