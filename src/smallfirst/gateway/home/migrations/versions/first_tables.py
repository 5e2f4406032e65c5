"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    def log(name: str, *columns: sa.Column[str]) -> None:
        op.create_table(
            name,
            sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
            sa.Column("task", sa.String(80), nullable=False, index=True),
            sa.Column("time", sa.Double, nullable=False),
            *columns,
            sqlite_autoincrement=True,  # so that no id comes twice
        )

    log("inbox", sa.Column("row", sa.Text, nullable=False))
    log("disagreements", sa.Column("texts", sa.Text, nullable=False))
    log(
        "events",
        sa.Column("kind", sa.String(40), nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("cascade", sa.String(64)),
    )
    op.create_table(
        "tasks", sa.Column("name", sa.String(80), primary_key=True), sa.Column("life", sa.Text, nullable=False)
    )
    op.create_table(
        "ledger",
        sa.Column("task", sa.String(80), primary_key=True),
        sa.Column("hour", sa.Integer, primary_key=True),
        sa.Column("figure", sa.String(40), primary_key=True),
        sa.Column("value", sa.Double, nullable=False),
    )
    op.create_table(
        "replicas",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("started", sa.Double, nullable=False),
        sa.Column("seen", sa.Double, nullable=False),
        sa.Column("batch", sa.BigInteger, nullable=False),
    )
