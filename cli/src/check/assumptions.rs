//! What the library assumes of Dataverse, and a test of each.

use super::probe::{Operation, Probe, escape};
use dataverse_tower::api::metadata::ColumnType;
use serde_json::json;
use std::pin::Pin;
use uuid::Uuid;

pub(super) struct Assumption {
    pub(super) name: &'static str,
    pub(super) statement: &'static str,
    /// What it means for the user if it does not hold.
    pub(super) meaning: &'static str,
    pub(super) test: for<'a> fn(&'a mut Probe<'_>) -> Pin<Box<dyn Future<Output = Test> + 'a>>,
}

/// Its text holds statuses, codes and counts, and nothing of any row.
pub(super) enum Finding {
    AsAssumed,
    Differs(String),
    /// The table lacks what the test needs.
    Skipped(String),
    /// Something else went wrong, so it is not known.
    Failed(String),
}

/// The error ends a test early.
type Test = Result<Finding, Finding>;

pub(super) const ASSUMPTIONS: &[Assumption] = &[
    Assumption {
        name: "batch-stops",
        statement: "A batch stops at its first failure, and keeps the writes before it.",
        meaning: "After a failure in a batch, do not rely on which other operations ran. Use a \
                  change set for writes that depend on each other.",
        test: |probe| Box::pin(batch_stops(probe)),
    },
    Assumption {
        name: "batch-continues",
        statement: "With odata.continue-on-error, every operation runs and has its own answer.",
        meaning: "One bad request may fail or hold up others that share its batch. Leave batching \
                  off, and expect the bulk writer to stop at bad rows.",
        test: |probe| Box::pin(batch_continues(probe)),
    },
    Assumption {
        name: "change-set",
        statement: "A change set that fails is rolled back, and answers with the failure alone.",
        meaning: "Writes that are reported as not run may have landed, and a throttled change set \
                  may be written twice. Avoid change sets, or give each new row its id.",
        test: |probe| Box::pin(change_set(probe)),
    },
    Assumption {
        name: "part-headers",
        statement: "An operation in a batch obeys its own If-Match, If-None-Match and Prefer.",
        meaning: "In a batch, an update may create a row, and a create may overwrite one. Do not \
                  use batching, batches or the bulk writer here.",
        test: |probe| Box::pin(part_headers(probe)),
    },
    Assumption {
        name: "batch-headers",
        statement: "An operation in a batch does not inherit the batch's Prefer.",
        meaning: "The library sets it on each operation, so it is not affected. In batches of your \
                  own, a header on the batch reaches every operation.",
        test: |probe| Box::pin(batch_headers(probe)),
    },
    Assumption {
        name: "bulk-writes",
        statement: "CreateMultiple keeps the ids that it is given and lists them in order, and \
                    UpsertMultiple goes by the id column.",
        meaning: "If the rows are not under their ids, a bulk job that is run again duplicates \
                  them. The order of the list matters only to your own calls.",
        test: |probe| Box::pin(bulk_writes(probe)),
    },
    Assumption {
        name: "bulk-rollback",
        statement: "A bulk message that fails writes none of its rows.",
        meaning: "After one bad row, the bulk writer sends the call's other rows again. They are \
                  not duplicated, but their plug-ins may run twice.",
        test: |probe| Box::pin(bulk_rollback(probe)),
    },
    Assumption {
        name: "bulk-errors",
        statement: "A bulk message fails with 0x80040237 for an id that is taken, and with \
                    0x80040217 for one that is missing.",
        meaning: "A bulk job that is run again finds the rows that exist only by sending each \
                  alone, which is slow and uses more of the entitlement.",
        test: |probe| Box::pin(bulk_errors(probe)),
    },
    Assumption {
        name: "key-spelling",
        statement: "An alternate key ignores case, accents and trailing spaces.",
        meaning: "Keys that differ only in those ways are different rows here, and the library may \
                  take one for the other. Spell each key in one way.",
        test: |probe| Box::pin(key_spelling(probe)),
    },
    Assumption {
        name: "odd-keys",
        statement: "A key with a slash cannot stand in a URL, and a query finds its row.",
        meaning: "If the query misses the row, writes by such keys fail. If the URL works, the \
                  library only spends a query that it could save.",
        test: |probe| Box::pin(odd_keys(probe)),
    },
    Assumption {
        name: "id-order",
        statement: "Ids are ordered as SQL Server orders them.",
        meaning: "Results stay right, since only the server compares ids. The emulator's rows come \
                  in another order than yours.",
        test: |probe| Box::pin(id_order(probe)),
    },
    Assumption {
        name: "id-ranges",
        statement: "gt and le work on the primary id, and agree with its order.",
        meaning: "A table cannot be read in parallel by ranges of ids. Page through it in turn.",
        test: |probe| Box::pin(id_ranges(probe)),
    },
    Assumption {
        name: "in",
        statement: "In finds rows by a list of ids, and by a list of texts with quotes in them.",
        meaning: "The bulk writer cannot read rows back, so after a lost reply it reports them as \
                  unknown. Keys that no URL can hold do not work.",
        test: |probe| Box::pin(one_of(probe)),
    },
    Assumption {
        name: "state-on-create",
        statement: "A create ignores statecode, and refuses a status of another state.",
        meaning: "The bulk writer sets the state by an update, which this environment may not need. \
                  A typed create that gives statecode can make an inactive row.",
        test: |probe| Box::pin(state_on_create(probe)),
    },
];

fn judge(holds: bool, seen: impl Into<String>) -> Test {
    Ok(if holds { Finding::AsAssumed } else { Finding::Differs(seen.into()) })
}

/// Creates a row twice, which fails, and then another. Returns the batch's status, the statuses of
/// its parts, and whether each row exists.
async fn fail_in_batch(
    probe: &mut Probe<'_>,
    pack: fn(&[Operation]) -> Operation,
) -> Result<(u16, Vec<u16>, [bool; 2]), Finding> {
    let [first, last] = [probe.new_id(), probe.new_id()];
    let reply = probe.send(pack(&[first, first, last].map(|id| probe.create(id)))).await?;
    Ok((reply.status, reply.parts(), [probe.exists(first).await?, probe.exists(last).await?]))
}

fn describe((status, parts, [before, after]): &(u16, Vec<u16>, [bool; 2])) -> String {
    let fate = |exists: &bool| if *exists { "was written" } else { "was not" };
    format!(
        "{status} with the parts {parts:?}; the row before the failure {}, and the one after it {}",
        fate(before),
        fate(after)
    )
}

async fn batch_stops(probe: &mut Probe<'_>) -> Test {
    let seen = fail_in_batch(probe, Operation::batch).await?;
    judge(
        matches!((seen.0, &seen.1[..], seen.2), (400.., [204, 400..600], [true, false])),
        describe(&seen),
    )
}

async fn batch_continues(probe: &mut Probe<'_>) -> Test {
    let pack =
        |operations: &[_]| Operation::batch(operations).header("prefer", "odata.continue-on-error");
    let seen = fail_in_batch(probe, pack).await?;
    judge(
        matches!((seen.0, &seen.1[..], seen.2), (200, [204, 400..600, 204], [true, true])),
        describe(&seen),
    )
}

async fn change_set(probe: &mut Probe<'_>) -> Test {
    let seen = fail_in_batch(probe, Operation::change_set).await?;
    judge(matches!((&seen.1[..], seen.2), ([400..600], [false, false])), describe(&seen))
}

async fn part_headers(probe: &mut Probe<'_>) -> Test {
    let [made, missing] = [probe.new_id(), probe.new_id()];
    let mut statuses = Vec::new();
    // One to a batch, so that this does not depend on what follows a failure.
    for operation in [
        probe.create(made).header("prefer", "return=representation"),
        probe.upsert(made).header("if-none-match", "*"),
        probe.upsert(missing).header("if-match", "*"),
    ] {
        statuses.extend(probe.send(Operation::batch(&[operation])).await?.parts());
    }
    judge(statuses == [201, 412, 404], format!("{statuses:?}, in place of [201, 412, 404]"))
}

async fn batch_headers(probe: &mut Probe<'_>) -> Test {
    let id = probe.new_id();
    let batch = Operation::batch(&[probe.create(id)]).header("prefer", "return=representation");
    let parts = probe.send(batch).await?.parts();
    judge(parts == [204], format!("the parts {parts:?}, in place of [204]"))
}

fn require_bulk_messages(probe: &Probe<'_>) -> Result<(), Finding> {
    let skipped = || Finding::Skipped("the table has no bulk messages".into());
    probe.table.has_bulk_messages.then_some(()).ok_or_else(skipped)
}

async fn bulk_writes(probe: &mut Probe<'_>) -> Test {
    require_bulk_messages(probe)?;
    let [first, second, third] = [(); 3].map(|()| probe.new_id());
    let created =
        probe.send(probe.multiple("Create", &[probe.row(first), probe.row(second)])).await?;
    let upserted =
        probe.send(probe.multiple("Upsert", &[probe.row(second), probe.row(third)])).await?;
    let is_in_order = created.json()["Ids"] == json!([first, second]);
    let are_stored = probe.exists(first).await? && probe.exists(third).await?;
    let seen = format!(
        "the answers {} and {}; ids listed in order: {is_in_order}; rows under their ids: {are_stored}",
        created.summary(),
        upserted.summary()
    );
    judge(is_in_order && are_stored && upserted.status < 300, seen)
}

/// Has `CreateMultiple` fail on its second row. Returns its answer, and the first row's id.
async fn fail_in_bulk(probe: &mut Probe<'_>) -> Result<(String, Uuid), Finding> {
    require_bulk_messages(probe)?;
    let [new, taken] = [probe.new_id(), probe.new_id()];
    probe.set_up(&probe.row(taken)).await?;
    let reply = probe.send(probe.multiple("Create", &[probe.row(new), probe.row(taken)])).await?;
    Ok((reply.summary(), new))
}

async fn bulk_rollback(probe: &mut Probe<'_>) -> Test {
    let (answer, new) = fail_in_bulk(probe).await?;
    judge(!probe.exists(new).await?, format!("{answer}, and the row before the bad one was kept"))
}

async fn bulk_errors(probe: &mut Probe<'_>) -> Test {
    let (taken, _) = fail_in_bulk(probe).await?;
    let id = probe.new_id();
    let missing = probe.send(probe.multiple("Update", &[probe.row(id)])).await?.summary();
    judge(
        taken.ends_with("0x80040237") && missing.ends_with("0x80040217"),
        format!("{taken} and {missing}"),
    )
}

/// Creates a row whose alternate key is the run's tag and `suffix`. Returns its id, the key's
/// column and its value.
async fn keyed_row(probe: &mut Probe<'_>, suffix: &str) -> Result<(Uuid, String, String), Finding> {
    let (table, value) = (probe.table.clone(), format!("{}{suffix}", probe.tag));
    let keys = table.keys.iter().filter(|key| key.is_active && key.columns.len() == 1);
    let column = keys.filter_map(|key| table.column(&key.columns[0])).find(|column| {
        column.kind == ColumnType::String
            && column.is_valid_for_create
            && column.max_length > Some(value.len())
            && column.logical_name != probe.text_column
    });
    let skipped = || {
        Finding::Skipped("the table has no alternate key of one text column beside its name; name another with --table".into())
    };
    let (column, id) = (column.ok_or_else(skipped)?.logical_name.clone(), probe.new_id());
    let mut row = probe.row(id);
    row[&column] = value.clone().into();
    probe.set_up(&row).await.map(|()| (id, column, value))
}

async fn key_spelling(probe: &mut Probe<'_>) -> Test {
    let (_, column, value) = keyed_row(probe, "a").await?;
    let mut statuses = Vec::new();
    for spelling in [value.to_uppercase(), format!("{}á", probe.tag), format!("{value} ")] {
        let key = format!("{column}='{}'", escape(&spelling));
        statuses.push(probe.send(probe.get(key, &column)).await?.status);
    }
    judge(
        statuses == [200; 3],
        format!("{statuses:?} in capitals, with an accent and with a space"),
    )
}

async fn odd_keys(probe: &mut Probe<'_>) -> Test {
    let (id, column, value) = keyed_row(probe, "/7").await?;
    let by_url = probe.send(probe.get(format!("{column}='{}'", escape(&value)), &column)).await?;
    let found = probe.find(&format!("{column} eq '{value}'")).await?;
    let seen = format!("{} for the URL, and {} rows for the query", by_url.summary(), found.len());
    judge(by_url.status >= 400 && found == [id], seen)
}

/// Creates rows whose ids differ from one random id in a single byte each, in SQL Server's order.
async fn ordered_rows(
    probe: &mut Probe<'_>,
    places: &[usize],
) -> Result<(Vec<Uuid>, String), Finding> {
    let mut base = Uuid::new_v4().into_bytes();
    for &place in places {
        base[place] &= !1;
    }
    let mut ids = Vec::new();
    for &place in places {
        let mut bytes = base;
        bytes[place] |= 1;
        let id = probe.claim(Uuid::from_bytes(bytes));
        probe.set_up(&probe.row(id)).await?;
        ids.push(id);
    }
    let terms: Vec<_> =
        ids.iter().map(|id| format!("{} eq {id}", probe.table.primary_id)).collect();
    Ok((ids, format!("({})", terms.join(" or "))))
}

/// Some of an id's bytes, from the least significant to the most.
const BYTES_BY_WEIGHT: [usize; 8] = [0, 3, 4, 7, 9, 8, 15, 10];

async fn id_order(probe: &mut Probe<'_>) -> Test {
    let (ids, filter) = ordered_rows(probe, &BYTES_BY_WEIGHT).await?;
    let found = probe.find(&filter).await?;
    let ranks: Vec<_> =
        found.iter().filter_map(|id| ids.iter().position(|own| own == id)).collect();
    judge(found == ids, format!("{} rows came in the order {ranks:?}", ids.len()))
}

async fn id_ranges(probe: &mut Probe<'_>) -> Test {
    let (_, filter) = ordered_rows(probe, &[0, 7, 8, 10]).await?;
    let [first, second, third, _] = probe.find(&filter).await?[..] else {
        return Err(Finding::Failed("a query missed rows that had been created".into()));
    };
    let id = &probe.table.primary_id;
    let found = probe.find(&format!("{filter} and {id} gt {first} and {id} le {third}")).await?;
    judge(
        found == [second, third],
        format!("a range of 2 rows gave {} rows, or other ones", found.len()),
    )
}

async fn one_of(probe: &mut Probe<'_>) -> Test {
    let (id, text) = (probe.new_id(), format!("{} O'B \"7\"", probe.marker));
    let mut row = probe.row(id);
    row[&probe.text_column] = text.clone().into();
    probe.set_up(&row).await?;
    let mut found = Vec::new();
    for (column, values) in [
        (&probe.table.primary_id, json!([Uuid::new_v4(), id])),
        (&probe.text_column, json!([format!("{} none", probe.marker), text])),
    ] {
        let filter = "Microsoft.Dynamics.CRM.In(PropertyName=@a,PropertyValues=@b)";
        let aliases = format!("&@a='{column}'&@b={}", escape(&values.to_string()));
        found.push(probe.find_with(filter, &aliases).await?);
    }
    judge(
        found == [[id], [id]],
        format!("{} rows by id and {} by text, in place of 1", found[0].len(), found[1].len()),
    )
}

async fn state_on_create(probe: &mut Probe<'_>) -> Test {
    let table = probe.table.clone();
    let states = table.column("statecode").map_or(&[][..], |column| &column.options);
    let [first, second, ..] = states else {
        return Err(Finding::Skipped("the table has no second state".into()));
    };
    let [with_state, with_status] = [probe.new_id(), probe.new_id()];
    let mut row = probe.row(with_state);
    row["statecode"] = second.value.into();
    let ignored = probe.send(probe.post(&row)).await?;
    let state = probe.send(probe.get(with_state, "statecode")).await?.json()["statecode"].take();

    row[&table.primary_id] = json!(with_status);
    row["statuscode"] = second.default_status.into();
    let refused = probe.send(probe.post(&row)).await?;
    let seen = format!(
        "{} for a state alone, which made a row in state {}; {} with its status",
        ignored.summary(),
        state.as_i64().map_or("none".into(), |state| state.to_string()),
        refused.summary()
    );
    judge(state == first.value && refused.status == 400, seen)
}
