// Uses the npm package dynamics-web-api, unmodified. Arguments: a URL and a bearer token.
const assert = require("node:assert/strict");
const { DynamicsWebApi } = require("dynamics-web-api");

const [serverUrl, token] = process.argv.slice(2);
const settings = { serverUrl, onTokenRefresh: async () => token };
const api = new DynamicsWebApi(settings);
const column = (reply, name) => reply.value.map((row) => row[name]);

async function rows() {
  const collection = "contacts";
  const data = { firstname: "First", lastname: "Last", jobtitle: "Buyer", gendercode: 2 };
  const created = await api.create({ collection, data, returnRepresentation: true });
  const key = created.contactid;
  assert.equal(created.fullname, "First Last");

  await api.update({ collection, key, data: { annualincome: 45000 } });
  await api.updateSingleProperty({ collection, key, fieldValuePair: { telephone1: "555" } });
  await api.deleteRecord({ collection, key, property: "jobtitle" });
  const select = ["annualincome", "gendercode", "jobtitle", "telephone1", "_ownerid_value"];
  const read = await api.retrieve({ collection, key, select, includeAnnotations: "*" });
  assert.deepEqual(
    [read.annualincome_Formatted, read.gendercode_Formatted, read.jobtitle, read.telephone1],
    ["$45,000.00", "Female", null, "555"],
  );
  assert.equal(read._ownerid_value_LogicalName, "systemuser");

  const owner = await api.retrieve({ collection, key, select: ["ownerid/$ref"] });
  const me = await api.callFunction("WhoAmI");
  assert.deepEqual([owner.collection, owner.id], ["systemusers", me.UserId]);
  assert.equal(await api.upsert({ collection, key, data, ifnonematch: "*" }), null);
  assert.equal(await api.deleteRecord({ collection, key, ifmatch: 'W/"1"' }), false);
  assert.equal(await api.deleteRecord({ collection, key }), true);
}

async function queries() {
  const collection = "accounts";
  const tracked = { collection, select: ["name"], trackChanges: true };
  const { oDataDeltaLink } = await api.retrieveMultiple(tracked);
  for (let number = 0; number < 7; number++) {
    await api.upsert({ collection, key: `accountnumber='N${number}'`, data: { name: `Q${number}` } });
  }
  assert.equal((await api.retrieveMultiple(tracked, oDataDeltaLink)).value.length, 7);

  const paged = { collection, select: ["name"], filter: "statecode eq 0", maxPageSize: 3 };
  const first = await api.retrieveMultiple({ ...paged, count: true });
  assert.deepEqual([first.oDataCount, first.value.length], [7, 3]);
  assert.equal((await api.retrieveAll(paged)).value.length, 7);
  assert.equal(await api.count({ collection }), 7);
  assert.equal(await api.count({ collection, filter: "name gt 'Q4'" }), 2);
  assert.equal(await api.countAll(paged), 7);

  const fetchXml = `<fetch mapping="logical" count="3"><entity name="account">
    <attribute name="name"/><order attribute="name" descending="true"/></entity></fetch>`;
  const all = await api.fetchAll({ collection, fetchXml });
  assert.equal(column(all, "name").join(""), "Q6Q5Q4Q3Q2Q1Q0");

  const byName = new DynamicsWebApi({ ...settings, useEntityNames: true });
  assert.equal((await byName.retrieve({ collection: "account", key: "accountnumber='N2'" })).name, "Q2");
  const parameters = { LocalizedStandardName: "Tokyo Standard Time", LocaleId: 1033 };
  const zone = await api.callFunction({ name: "GetTimeZoneCodeByLocalizedName", parameters });
  assert.equal(zone.TimeZoneCode, 235);
}

async function relationships() {
  const data = { name: "Parent", Account_Tasks: [{ subject: "Call" }] };
  const primaryKey = await api.create({ collection: "accounts", data });
  const relatedKey = await api.create({ collection: "contacts", data: { lastname: "Child" } });
  const link = { collection: "accounts", primaryKey, relatedCollection: "contacts", relatedKey };
  const many = { ...link, relationshipName: "contact_customer_accounts" };
  const one = { ...link, navigationProperty: "primarycontactid" };
  const expand = [
    { property: "contact_customer_accounts", select: ["fullname"] },
    { property: "Account_Tasks", select: ["subject"], top: 1 },
    { property: "primarycontactid", select: ["fullname"] },
  ];
  const related = async () => {
    const row = await api.retrieve({ collection: "accounts", key: primaryKey, select: ["name"], expand });
    return [row.contact_customer_accounts.length, row.Account_Tasks.length, row.primarycontactid?.fullname];
  };
  await api.associate(many);
  await api.associateSingleValued(one);
  assert.deepEqual(await related(), [1, 1, "Child"]);
  const through = { collection: "accounts", key: primaryKey, navigationProperty: "primarycontactid" };
  assert.equal((await api.retrieve({ ...through, select: ["fullname"] })).fullname, "Child");
  await api.disassociate(many);
  await api.disassociateSingleValued(one);
  assert.deepEqual(await related(), [0, 1, undefined]);
}

async function batches() {
  api.startBatch();
  api.create({ collection: "contacts", data: { lastname: "Batched" }, contentId: "1" });
  api.create({ collection: "accounts", data: { name: "Bound", "primarycontactid@odata.bind": "$1" } });
  api.retrieveMultiple({ collection: "accounts", filter: "primarycontactid/lastname eq 'Batched'" });
  const [contact, , found] = await api.executeBatch();
  assert.deepEqual(column(found, "_primarycontactid_value"), [contact]);

  api.startBatch();
  api.create({ collection: "accounts", data: { name: "Undone" } });
  api.create({ collection: "accounts", data: { industrycode: -5 } });
  await assert.rejects(api.executeBatch());
  assert.equal(await api.count({ collection: "accounts", filter: "name eq 'Undone'" }), 0);
}

async function metadata() {
  const entityKey = "LogicalName='account'";
  assert.equal((await api.retrieveEntity({ key: entityKey, select: ["SchemaName"] })).SchemaName, "Account");
  const filter = "OwnershipType eq Microsoft.Dynamics.CRM.OwnershipTypes'UserOwned'";
  assert(column(await api.retrieveEntities({ select: ["LogicalName"], filter }), "LogicalName").includes("task"));
  const castType = "Microsoft.Dynamics.CRM.MoneyAttributeMetadata";
  assert(column(await api.retrieveAttributes({ entityKey, castType }), "LogicalName").includes("revenue"));
  const revenue = await api.retrieveAttribute({ entityKey, attributeKey: "LogicalName='revenue'", castType });
  assert.equal(revenue.Precision, 2);
  const children = await api.retrieveRelationships({
    castType: "Microsoft.Dynamics.CRM.OneToManyRelationshipMetadata",
    select: ["SchemaName"],
    filter: "ReferencedEntity eq 'account'",
  });
  assert(column(children, "SchemaName").includes("Account_Tasks"));
  assert.match(await api.retrieveCsdlMetadata(), /<EntitySet Name="accounts"/);
}

async function files() {
  const Attributes = [{ "@odata.type": "Microsoft.Dynamics.CRM.FileAttributeMetadata", SchemaName: "new_Scan" }];
  await api.createEntity({ data: { SchemaName: "new_Paper", Attributes } });
  const file = { collection: "new_papers", property: "new_scan" };
  file.key = await api.create({ collection: file.collection, data: {} });
  // More than one chunk each way.
  const data = require("node:crypto").randomBytes(5_000_000);
  await api.uploadFile({ ...file, fileName: "scan.bin", data });
  const download = await api.downloadFile(file);
  assert(download.fileName === "scan.bin" && data.equals(download.data));
  assert.equal(await api.deleteRecord(file), true);
}

(async () => {
  for (const part of [rows, queries, relationships, batches, metadata, files]) {
    await part();
  }
})();
