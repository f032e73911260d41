"""Uses the PyPI package dataverse-api, unmodified. Arguments: a URL and a bearer token."""

import sys

from dataverse_api import DataverseClient
from dataverse_api.metadata.attributes import IntegerAttributeMetadata, StringAttributeMetadata
from dataverse_api.metadata.entity import EntityMetadata, define_entity
from dataverse_api.utils.labels import define_label
from requests import Session

url, token = sys.argv[1:]
session = Session()
session.headers["Authorization"] = f"Bearer {token}"
client = DataverseClient(session=session, environment_url=url)


def succeeded(responses):
    """The package logs a failed write, and returns its response with the others."""
    assert responses and all(response.ok for response in responses), [r.text for r in responses]


def labels(text):
    return {"description": define_label(text), "display_name": define_label(text)}


assert len(client.entity(logical_name="organization").read(select=["name"])) == 1

accounts = client.entity(logical_name="account")
for mode in ["individual", "multiple", "batch"]:
    rows = [{"name": f"{mode} {n}", "accountnumber": f"{mode}{n}", "revenue": n * 1000} for n in range(4)]
    succeeded(accounts.create(data=rows, mode=mode))
for mode in ["individual", "batch"]:
    rows = [{"accountnumber": key, "telephone1": mode} for key in ["batch3", f"new {mode}"]]
    succeeded(accounts.upsert(data=rows, altkey_name="accountnumber", mode=mode))
assert len(accounts.read(select=["name"], page_size=5)) == 14

[richest] = accounts.read(
    select=["name", "revenue", "telephone1"],
    filter="revenue gt 2000",
    order_by="name",
    expand="createdby($select=fullname)",
    top=1,
    return_formatted_values=True,
)
assert richest["revenue@OData.Community.Display.V1.FormattedValue"] == "$3,000.00", richest
assert (richest["telephone1"], richest["createdby"]["fullname"]) == ("batch", "a"), richest

succeeded(accounts.delete_columns(["telephone1"], mode="batch", filter="telephone1 ne null"))
succeeded(accounts.delete(mode="batch", filter="name eq null"))
succeeded(accounts.delete(filter="startswith(name,'multiple')"))
assert [row["telephone1"] for row in accounts.read(select=["telephone1"])] == [None] * 8

name = StringAttributeMetadata(schema_name="new_Name", is_primary_name=True, **labels("Name"))
created = client.create_entity(define_entity("new_Part", [name], **labels("Part")), return_representation=True)
assert EntityMetadata.model_validate_dataverse(created.json()).schema_name == "new_Part"
definition = client.get_entity_definition("new_part")
definition.display_name.localized_labels[0].label = "Spare Part"
client.update_entity(definition)
assert client.get_entity_definition("new_part").display_name.localized_labels[0].label == "Spare Part"

parts = client.entity(logical_name="new_part")
parts.add_attribute(IntegerAttributeMetadata(schema_name="new_Stock", min_value=0, max_value=9, **labels("Stock")))
succeeded(parts.create(data=[{"new_name": "Bolt", "new_stock": 7}]))
