//! `dvtower export`: copies a table, or its changes, to a file.

mod columns;
mod format;
mod output;
mod progress;
mod row;
mod state;

use crate::{
    say, signals,
    source::Source,
    whole_file::{WholeFile, about, resolve},
};
use columns::Columns;
use dataverse_tower::api::{
    self, Change, ChangeQuery, ChangeToken, Client, Query, metadata::TableMetadata,
};
use format::Format;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use output::Output;
use serde::Serialize;
use serde_json::value::RawValue;
use state::{State, Subject};
use std::{path::PathBuf, sync::Arc};
use tokio::time::Instant;
use tower::BoxError;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    source: Source,
    /// The table's logical name or entity set
    table: String,
    /// The file to write: .csv, .jsonl, .xlsx or .parquet
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Only these columns, and the primary id
    #[arg(long, value_name = "a,b", value_delimiter = ',')]
    select: Vec<String>,
    /// Only the rows that meet this OData condition
    #[arg(long, value_name = "ODATA", conflicts_with = "changes")]
    filter: Option<String>,
    /// Write choices as their labels, and add the names of lookups
    #[arg(long)]
    labels: bool,
    /// Write only what has changed since the run that saved this file
    #[arg(long, value_name = "STATE")]
    changes: Option<PathBuf>,
    /// In CSV, leave text as it is even if a spreadsheet would run it as a formula
    #[arg(long)]
    raw: bool,
    /// End with one JSON object that sums up the run
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Summary {
    /// All that were written, deletions included.
    rows: u64,
    deleted: u64,
    /// Whether the file replaces earlier ones, and does not just add to them.
    full_copy: bool,
    seconds: f64,
}

struct Export<'a> {
    options: &'a Options,
    client: Client,
    table: Arc<TableMetadata>,
    columns: Arc<Columns>,
    format: Format,
}

pub(crate) async fn run(options: Options) -> Result<(), BoxError> {
    let (started, stop) = (Instant::now(), signals::stop()?);
    let mut summary = tokio::select! {
        summary = export(&options) => summary?,
        () = stop => return Err("stopped; no file has changed".into()),
    };
    summary.seconds = started.elapsed().as_millis() as f64 / 1000.0;
    let Summary { rows, deleted, seconds, .. } = summary;
    let out = options.out.display();
    say(match (options.json, summary.full_copy) {
        (true, _) => serde_json::to_string(&summary)?,
        (false, true) => format!("{out}: a full copy of {rows} rows, in {seconds:.1} s"),
        (false, false) => {
            format!("{out}: {} changed and {deleted} deleted, in {seconds:.1} s", rows - deleted)
        }
    });
    Ok(())
}

async fn export(options: &Options) -> Result<Summary, BoxError> {
    let format = Format::of(&options.out, options.raw).map_err(about(&options.out))?;
    let dataverse = options.source.connect()?;
    let (client, name) = (dataverse.client(), &options.table);
    let table = client.metadata(name).await.map_err(|error| format!("{name}: {error}"))?;
    let columns = Arc::new(Columns::choose(&table, options)?);
    let export = Export { options, client, table, columns, format };
    let Some(path) = &options.changes else { return Ok(export.copy(None).await?.0) };

    if !export.table.has_change_tracking {
        return Err(format!(
            "`{name}` does not track changes. Turn on \"Track changes\" in the table's properties, \
             or leave out --changes"
        )
        .into());
    }
    let subject = Subject {
        environment: dataverse.origin().to_string(),
        table: export.table.logical_name.clone(),
        columns: export.columns.properties.clone(),
        labels: options.labels,
    };
    let state_file = WholeFile::create(path).map_err(about(path))?;
    if resolve(&options.out).is_ok_and(|out| out == state_file.target()) {
        return Err("--out and --changes name the same file".into());
    }
    let since = State::token_for(&subject, path).map_err(about(path))?;
    let (summary, token) = match export.copy(since).await {
        Err(error) if error.downcast_ref().is_some_and(api::Error::is_expired_token) => {
            eprintln!("dvtower: the change token has expired, so this is a full copy");
            export.copy(None).await?
        }
        result => result?,
    };
    let token = token.ok_or("the changes ended without a token")?;
    State::new(subject, token, summary.full_copy).save(state_file).map_err(about(path))?;
    Ok(summary)
}

impl Export<'_> {
    /// Returns once the file is safe on disk, with the token for the next run if there is one.
    async fn copy(
        &self,
        since: Option<ChangeToken>,
    ) -> Result<(Summary, Option<ChangeToken>), BoxError> {
        let path = &self.options.out;
        let mut output =
            Output::create(path, self.format, self.columns.clone()).map_err(about(path))?;
        let mut summary = Summary { full_copy: since.is_none(), ..Summary::default() };
        let is_whole_table = summary.full_copy && self.options.filter.is_none();
        let bar = progress::bar(&self.client, is_whole_table.then_some(&self.table)).await;

        let (mut changes, mut token) = (self.read(since), None);
        while let Some(change) = changes.try_next().await? {
            let row = match change {
                Change::Upsert(row) => row,
                Change::Deleted(id) => {
                    summary.deleted += 1;
                    self.columns.deletion(id)?
                }
                Change::Done(next) => {
                    token = Some(next);
                    continue;
                }
            };
            output.write(row).await.map_err(about(path))?;
            summary.rows += 1;
            bar.set_position(summary.rows);
        }
        output.commit().await.map_err(about(path))?;
        Ok((summary, token))
    }

    fn read(
        &self,
        since: Option<ChangeToken>,
    ) -> BoxStream<'static, Result<Change<Box<RawValue>>, api::Error>> {
        let (client, table) = (&self.client, &self.table.entity_set);
        let annotations = self.columns.annotations();
        // The names of all columns might not fit in a URL.
        let selected = (!self.options.select.is_empty()).then_some(&self.columns.properties);
        if self.options.changes.is_some() {
            let query = selected.into_iter().fold(client.changes(table), ChangeQuery::select);
            let query = annotations.as_deref().into_iter().fold(query, ChangeQuery::prefer);
            return query.since(since).rows().boxed();
        }
        let query = selected.into_iter().fold(client.query(table), Query::select);
        let query = annotations.as_deref().into_iter().fold(query, Query::prefer);
        let query = self.options.filter.as_deref().into_iter().fold(query, Query::filter);
        query.scan().map_ok(Change::Upsert).boxed()
    }
}
