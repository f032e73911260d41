//! Brings a record of an earlier format up to date.

use serde_json::{Value, json};

/// Format 1 told interactive calls from all others. Those become `Normal`, which holds nothing back.
/// `None` if the record is damaged.
pub(super) fn from_format_1(mut record: Value) -> Option<Value> {
    let priority = |class: &Value| json!(if class == "live" { "interactive" } else { "normal" });
    for worker in record.get_mut("workers")?.as_array_mut()? {
        worker.get_mut("waiting")?.as_array_mut()?.push(Value::Null);
        let settings = worker.get_mut("settings")?.as_object_mut()?;
        let limits = settings.remove("advice")?;
        settings.insert("suggested_limits".into(), json!([limits[0], limits[1], limits[1]]));
        for slot in worker.get_mut("slots")?.as_array_mut()? {
            let slot = slot.as_object_mut()?;
            slot.insert("priority".into(), priority(slot.get("class")?));
        }
    }
    for answer in record.get_mut("answers")?.as_array_mut()? {
        *answer = json!([answer[0], priority(&answer[1]), answer[2], answer[3]]);
    }
    let bucket = |old: &Value| json!([old[0], [old[1][0], old[1][1], [0, 0]]]);
    let spent: Vec<_> = record["spent"].as_array()?.iter().map(bucket).collect();
    let evidence = [0, 1].map(|which| {
        let (refusal, proven) = (&record["lessons"][which], &record["proven"][which]);
        json!({ "refusal": refusal, "proven": proven, "most_left": 0 })
    });
    let (cost, crowded) = (&record["cost"], record.get("crowded").filter(|at| !at.is_null()));
    let changed = json!({
        "format": 2,
        "account": { "spent": spent, "cost": [cost[0], cost[1], cost[1]], "evidence": evidence },
        "last_request": [record["last_live"], null, null],
        "concurrency_refusal": crowded.map(|refusal| [&refusal["level"], &refusal["at"]]),
    });
    record.as_object_mut()?.extend(changed.as_object()?.clone());
    Some(record)
}
