"""Reads the Parquet and XLSX exports of the table with every type."""

import json
import sys
from datetime import date, datetime, timezone
from decimal import Decimal

import openpyxl
import pyarrow.parquet
from openpyxl.utils.escape import unescape

stem, texts = sys.argv[1], json.loads(sys.argv[2])


def check(row, **expected):
    for name, value in expected.items():
        assert (row[name], type(row[name])) == (value, type(value)), (name, row[name])


rows = pyarrow.parquet.read_table(f"{stem}.parquet").to_pylist()
check(rows[0], n=-7, big=5, flag=True, ratio=0.25, size=2, text=None, buyertype="account")
check(rows[0], exact=Decimal("0.1"), price=Decimal("1200.5"), day=date(2024, 2, 29))
check(rows[0], clock=datetime(2024, 3, 31, 2, 30))
check(rows[0], time=datetime(2024, 1, 2, 3, 4, 5, tzinfo=timezone.utc))
check(rows[1], big=2**63 - 1, day=date(1899, 12, 31), flag=False, n=None)
check(rows[1], exact=Decimal("-99999999999.9999999999"), price=Decimal("922337203685476.99"))
assert [row["text"] for row in rows[2:]] == texts

sheet = openpyxl.load_workbook(f"{stem}.xlsx")["sample"]
assert all(cell.data_type != "f" for row in sheet.rows for cell in row)
header, *values = sheet.values
assert list(header) == list(rows[0])
rows = [dict(zip(header, row)) for row in values]
check(rows[0], n=-7, big=5, flag=True, ratio=0.25, size=2, text=None, exact=0.1, price=1200.5)
check(rows[0], day=datetime(2024, 2, 29), time=datetime(2024, 1, 2, 3, 4, 5))
check(rows[1], big=str(2**63 - 1), day="1899-12-31", exact="-99999999999.9999999999")
assert [unescape(row["text"]) for row in rows[2:]] == texts

assert pyarrow.parquet.read_table(f"{stem}-empty.parquet").shape == (0, len(header))
