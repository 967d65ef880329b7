"""Alembic's entry point. `facenym.vault.database` passes it a connection that is already in a transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
