"""Why a connected machine cannot start tasks."""

from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.execute("ALTER TABLE machine ADD problem TEXT")
