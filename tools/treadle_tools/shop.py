"""A sample shop in a SQLite file: orders to look up, and refunds that need approval."""

import math
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path
from uuid import uuid4

from platformdirs import user_data_path

from treadle import ToolRuntime, tool
from treadle_tools.sql_process import result_lines
from treadle_tools.tables import format_result

_REFUNDED = "(SELECT coalesce(sum(cents), 0) FROM refunds WHERE order_id = orders.id)"
_ORDERS = f"""
    SELECT id, email, item, printf('$%.2f', cents / 100.0) AS paid,
           printf('$%.2f', {_REFUNDED} / 100.0) AS refunded, placed, status, tracking
    FROM orders
"""


class Shop:
    """`find_orders`, `get_order` and `refund`. Its file, by default in the data folder, is made when used."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = Path(path or user_data_path("treadle", appauthor=False) / "sample-shop.db")
        self.refund = tool("refund", needs_approval=True)(self._refund)
        """The tool `refund(order_id, amount, reason)`, which needs approval in an agent."""

    def find_orders(self, email: str) -> str:
        """List a customer's orders.

        Args:
            email: The customer's email address.
        """
        with self._database() as database:
            return format_result(
                result_lines(database.execute(f"{_ORDERS} WHERE email = ?", [email.strip()]))
            )

    def get_order(self, order_id: int) -> str:
        """Show an order's item, price, refunds, status and tracking number.

        Args:
            order_id: The order's number.
        """
        with self._database() as database:
            _refundable(database, order_id)
            return format_result(result_lines(database.execute(f"{_ORDERS} WHERE id = ?", [order_id])))

    def _refund(self, order_id: int, amount: float, reason: str, runtime: ToolRuntime | None = None) -> str:
        """Refund all or part of an order. A person is asked first.

        Args:
            order_id: The order's number.
            amount: Dollars, at most what was paid and not yet refunded.
            reason: Why, in a few words.
        """
        cents = round(amount * 100) if math.isfinite(amount * 100) else 0
        if cents <= 0 or not math.isclose(cents, amount * 100):
            raise ValueError(f"A refund is a positive amount in whole cents, not {amount}.")
        key = runtime.idempotency_key if runtime else uuid4().hex
        with self._database() as database:
            database.execute("BEGIN IMMEDIATE")
            if not database.execute("SELECT 1 FROM refunds WHERE key = ?", [key]).fetchone():
                if cents > (left := _refundable(database, order_id)):
                    raise ValueError(f"Order {order_id} has only ${left / 100:.2f} left to refund.")
                database.execute("INSERT INTO refunds VALUES (?, ?, ?, ?)", [key, order_id, cents, reason])
        return f"Refunded ${cents / 100:.2f} on order {order_id}."

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self._path, timeout=30)) as database, database:
            database.executescript(files("treadle_tools").joinpath("shop.sql").read_text(encoding="utf-8"))
            yield database


def _refundable(database: sqlite3.Connection, order_id: int) -> int:
    row = database.execute(f"SELECT cents - {_REFUNDED} FROM orders WHERE id = ?", [str(order_id)]).fetchone()
    if row is None:
        raise LookupError(f"There is no order {order_id}. find_orders lists a customer's orders.")
    return int(row[0])
