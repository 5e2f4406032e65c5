"""Figures by the minute, Responses that replicas share, and disagreements with their conversations."""

import json

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

CUT_AT = 400  # characters, where version 1 ended each text without a mark


def upgrade() -> None:
    op.create_table(
        "recent",
        sa.Column("task", sa.String(80), primary_key=True),
        sa.Column("minute", sa.Integer, primary_key=True),
        sa.Column("figure", sa.String(40), primary_key=True),
        sa.Column("value", sa.Double, nullable=False),
    )
    op.create_table(
        "responses",
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("time", sa.Double, nullable=False, index=True),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("content", sa.Text, nullable=False),
    )
    table = sa.table("disagreements", sa.column("id"), sa.column("texts"))
    for id, stored in op.get_bind().execute(table.select()).all():
        texts = {
            name: text + " […the rest was not kept]" * (len(text) == CUT_AT)
            for name, text in json.loads(stored).items()
        }
        texts["conversation"] = [{"role": "last message", "text": texts["input"]}]
        op.execute(table.update().where(table.c.id == id).values(texts=json.dumps(texts)))
