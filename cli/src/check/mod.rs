//! `dvtower check`: signs each identity in.

mod assumptions;
mod conformance;
mod probe;

use crate::{say, source::Source};
use dataverse_tower::{Dataverse, SignedIn, classify::Signals};
use serde_json::{Value, json};
use std::sync::Arc;
use tower::BoxError;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    source: Source,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    conformance: conformance::Options,
}

struct Finding {
    name: Arc<str>,
    result: Result<SignedIn, String>,
    signals: Signals,
}

pub(crate) async fn run(options: Options) -> Result<(), BoxError> {
    let dataverse = options.source.read().and_then(|mut config| {
        // A check must work, and write nothing, whatever state the store is in.
        config.shared_budget.take().map(|url| dataverse_tower::store::open(&url)).transpose()?;
        Dataverse::builder().config(config).build()
    });
    let dataverse = dataverse.inspect_err(|error| {
        if options.json {
            say(json!({ "ok": false, "problem": error.to_string(), "identities": [] }));
        }
    })?;

    let findings = examine(&dataverse).await;
    let failed = findings.iter().filter(|finding| finding.result.is_err()).count();
    if !options.json {
        say(dataverse.origin());
        for finding in &findings {
            say(finding.to_text());
        }
    }
    let mut problem =
        (failed > 0).then(|| format!("{failed} of {} identities cannot be used", findings.len()));
    let identities: Vec<_> = findings.iter().map(Finding::to_json).collect();
    let mut report =
        json!({ "environment": dataverse.origin().to_string(), "identities": identities });
    // One identity does it all, since another may not see or delete its rows.
    if let Some(first) = findings.first().filter(|_| options.conformance.conformance && failed == 0)
    {
        let conformance =
            conformance::run(&dataverse, &first.name, &options.conformance, options.json).await;
        report["conformance"] = conformance.to_json();
        problem = conformance.problem;
    }
    if options.json {
        report["ok"] = problem.is_none().into();
        say(report);
    }
    problem.map_or(Ok(()), |problem| Err(problem.into()))
}

async fn examine(dataverse: &Dataverse) -> Vec<Finding> {
    let (signed_in, problems) = match dataverse.warm_up().await {
        Ok(signed_in) => (signed_in, Vec::new()),
        Err(error) => (error.signed_in, error.problems),
    };
    let pool = dataverse.pool().snapshot();
    let good = signed_in.into_iter().map(|identity| (identity.identity.clone(), Ok(identity)));
    let results = good.chain(problems.into_iter().map(|(name, problem)| (name, Err(problem))));
    let signals =
        |name: &str| pool.identity(name).map(|identity| identity.signals).unwrap_or_default();
    let mut findings: Vec<_> =
        results.map(|(name, result)| Finding { signals: signals(&name), name, result }).collect();
    findings.sort_by(|a, b| a.name.cmp(&b.name));
    findings
}

impl Finding {
    fn to_json(&self) -> Value {
        match &self.result {
            Err(problem) => json!({ "name": &*self.name, "ok": false, "problem": problem }),
            Ok(identity) => json!({
                "name": &*self.name,
                "ok": true,
                "user_id": identity.user_id,
                "organization_id": identity.organization_id,
                "hint": self.signals.hint,
                "requests_left": self.signals.requests_left,
                "execution_seconds_left": self.signals.time_left.map(|left| left.as_secs_f64()),
                "latency_ms": identity.latency.as_micros() as f64 / 1000.0,
            }),
        }
    }

    fn to_text(&self) -> String {
        let (name, Signals { hint, requests_left, time_left, .. }) = (&self.name, self.signals);
        let shown = |value: Option<String>| value.unwrap_or_else(|| "not given".to_owned());
        match &self.result {
            Err(problem) => format!("\n{name}: FAILED\n  {problem}"),
            Ok(identity) => [
                format!("\n{name}: ok"),
                format!("  user           {}", identity.user_id),
                format!("  organization   {}", identity.organization_id),
                format!("  hint           {}", shown(hint.map(|hint| hint.to_string()))),
                format!("  requests left  {}", shown(requests_left.map(|left| left.to_string()))),
                format!("  time left      {}", shown(time_left.map(|left| format!("{left:.2?}")))),
                format!("  latency        {:.0?}", identity.latency),
            ]
            .join("\n"),
        }
    }
}
