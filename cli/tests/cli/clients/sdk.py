"""Uses Microsoft's SDK as any program would: sdk.py URL TOKEN."""

import sys
import time

from azure.core.credentials import AccessToken
from PowerPlatform.Dataverse.client import DataverseClient
from PowerPlatform.Dataverse.core.errors import HttpError


class Key:
    def get_token(self, *scopes, **options):
        return AccessToken(sys.argv[2], int(time.time()) + 3600)


def upsert(number, name):
    return {"alternate_key": {"accountnumber": number}, "record": {"name": name}}


def work(client):
    records = client.records
    singles = [records.create("account", {"name": f"single {n}"}) for n in range(12)]
    bulk = records.create("account", [{"name": f"bulk {n}"} for n in range(30)])
    records.upsert("account", [upsert("O'Neil 1", "upserted")])
    records.upsert("account", [upsert("O'Neil 1", "upserted again"), upsert("2", "also upserted")])
    records.update("account", singles[0], {"name": "renamed"})
    records.update("account", bulk[:5], {"numberofemployees": 7})

    batch = client.batch.new()
    batch.records.create("account", {"name": "batched"})
    batch.records.retrieve("account", singles[0], select=["name"])
    with batch.changeset() as together:
        together.records.create("account", {"name": "in a change set"})
        together.records.update("account", singles[1], {"name": "renamed in a change set"})
    result = batch.execute()
    assert len(result.succeeded) == 4 and len(result.entity_ids) >= 2, result

    records.delete("account", singles[2])
    records.delete("account", [bulk[-1]])

    pages = [list(page) for page in records.list_pages("account", page_size=5)]
    rows = {row["name"]: row for page in pages for row in page}
    assert len(pages) == 9 and len(rows) == sum(map(len, pages)), pages
    assert {"renamed", "upserted again", "batched", "renamed in a change set"} <= rows.keys()
    assert "single 2" not in rows and rows["bulk 4"]["numberofemployees"] == 7
    print(len(rows), "accounts")


try:
    work(DataverseClient(sys.argv[1], Key()))
except HttpError as error:
    sys.exit(f"failed with status {error.status_code}: {error}")
