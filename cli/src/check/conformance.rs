//! `dvtower check --conformance`: says what it will write, tests the assumptions, and cleans up.

use super::{
    assumptions::{ASSUMPTIONS, Assumption, Finding},
    probe::{MAX_REQUESTS, MAX_ROWS, Probe},
};
use crate::{say, signals};
use dataverse_tower::Dataverse;
use serde_json::{Value, json};
use tower::BoxError;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Options {
    /// Also test what the library assumes of Dataverse. This writes a few rows, and removes them
    #[arg(long)]
    pub(super) conformance: bool,
    /// The table to write them in
    #[arg(long, default_value = "account", requires = "conformance")]
    table: String,
    /// Agree to those writes
    #[arg(long, requires = "conformance")]
    yes: bool,
}

#[derive(Default)]
pub(super) struct Report {
    plan: Option<String>,
    findings: Vec<(&'static Assumption, Finding)>,
    /// Why it is not a success.
    pub(super) problem: Option<String>,
}

/// With `is_quiet` it leaves standard output to the caller.
pub(super) async fn run(
    dataverse: &Dataverse,
    identity: &str,
    options: &Options,
    is_quiet: bool,
) -> Report {
    let mut report = Report::default();
    let result = report.fill(dataverse, identity, options, is_quiet).await;
    report.problem = result.err().map(|error| error.to_string());
    report
}

impl Report {
    async fn fill(
        &mut self,
        dataverse: &Dataverse,
        identity: &str,
        options: &Options,
        is_quiet: bool,
    ) -> Result<(), BoxError> {
        let mut probe = Probe::new(dataverse, identity, &options.table).await?;
        let plan = self.plan.insert(format!(
            "As `{identity}`, this creates up to {MAX_ROWS} rows in `{}` at {}, whose `{}` starts with \
             \"{}\". It changes and then deletes those rows and no others, in at most {MAX_REQUESTS} \
             requests, one at a time. The table's plug-ins, flows and auditing run as for any write.",
            probe.table.entity_set,
            dataverse.origin(),
            probe.text_column,
            probe.marker,
        ));
        if is_quiet {
            eprintln!("{plan}")
        } else {
            say(format_args!("\n{plan}\n"))
        }
        if !options.yes {
            return Err("nothing was written; add --yes to go ahead".into());
        }

        let stop = signals::stop()?;
        let tested = self.test(&mut probe, stop, is_quiet).await;
        let left = probe.clean_up().await;
        if left > 0 {
            let (column, marker) = (&probe.text_column, &probe.marker);
            let cause = tested.err().map(|error| format!("{error}; and ")).unwrap_or_default();
            return Err(format!(
                "{cause}{left} rows may be left; delete those whose `{column}` starts with \"{marker}\""
            )
            .into());
        }
        tested?;
        let count = |wanted: fn(&Finding) -> bool| {
            self.findings.iter().filter(|(_, one)| wanted(one)).count()
        };
        match (
            count(|one| matches!(one, Finding::Differs(_))),
            count(|one| matches!(one, Finding::Failed(_))),
        ) {
            (0, 0) => Ok(()),
            (0, failed) => Err(format!("{failed} of the checks could not be finished").into()),
            (differing, _) => {
                Err(format!("{differing} of the assumptions do not hold here").into())
            }
        }
    }

    /// A stop takes effect between checks, since a write that is cut short could land after the
    /// rows have been removed.
    async fn test(
        &mut self,
        probe: &mut Probe<'_>,
        stop: impl Future<Output = ()>,
        is_quiet: bool,
    ) -> Result<(), BoxError> {
        probe.check_rights().await?;
        let mut stop = std::pin::pin!(stop);
        for assumption in ASSUMPTIONS {
            tokio::select! {
                biased;
                () = &mut stop => return Err("it was stopped".into()),
                () = std::future::ready(()) => {}
            }
            let finding = (assumption.test)(probe).await.unwrap_or_else(|cause| cause);
            if !is_quiet {
                say(to_text(assumption, &finding));
            }
            self.findings.push((assumption, finding));
        }
        Ok(())
    }

    pub(super) fn to_json(&self) -> Value {
        let check = |(assumption, finding): &(&Assumption, Finding)| {
            let (result, detail) = match finding {
                Finding::AsAssumed => ("as_assumed", None),
                Finding::Differs(seen) => ("differs", Some(seen)),
                Finding::Skipped(why) => ("skipped", Some(why)),
                Finding::Failed(why) => ("failed", Some(why)),
            };
            let meaning = matches!(finding, Finding::Differs(_)).then_some(assumption.meaning);
            json!({ "name": assumption.name, "assumed": assumption.statement, "result": result, "detail": detail, "meaning": meaning })
        };
        let checks: Vec<_> = self.findings.iter().map(check).collect();
        json!({ "plan": self.plan, "checks": checks, "problem": self.problem })
    }
}

fn to_text(Assumption { name, statement, meaning, .. }: &Assumption, finding: &Finding) -> String {
    match finding {
        Finding::AsAssumed => format!("{name}: as assumed"),
        Finding::Skipped(why) => format!("{name}: skipped, since {why}"),
        Finding::Failed(why) => format!("{name}: FAILED, since {why}"),
        Finding::Differs(seen) => {
            format!(
                "{name}: DIFFERS\n  assumed  {statement}\n  seen     {seen}\n  meaning  {meaning}"
            )
        }
    }
}
