//! The progress bar. It shows only on a terminal.

use dataverse_tower::api::{Client, Literal, metadata::TableMetadata};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;
use std::time::Duration;

/// It has an end if all rows of `table` are read, and Dataverse says how many there are.
pub(super) async fn bar(client: &Client, table: Option<&TableMetadata>) -> ProgressBar {
    let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    if bar.is_hidden() {
        return bar;
    }
    let total = match table {
        Some(table) => rows_in(client, table).await,
        None => None,
    };
    let template = match total {
        Some(total) => {
            bar.set_length(total);
            "{wide_bar} {human_pos} of about {human_len} rows, {per_sec:0}, {eta} left"
        }
        None => "{spinner} {human_pos} rows, {per_sec:0}",
    };
    if let Ok(style) = ProgressStyle::with_template(template) {
        bar.set_style(style);
    }
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}

/// Dataverse's count is up to a day old.
async fn rows_in(client: &Client, table: &TableMetadata) -> Option<u64> {
    let parameters = [("EntityNames", Literal::json(&[&table.logical_name]))];
    let call = client.function("RetrieveTotalRecordCount", &parameters);
    let answer: Value = call.await.ok()?;
    answer["EntityRecordCountCollection"]["Values"][0].as_u64().filter(|rows| *rows > 0)
}
