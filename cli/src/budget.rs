use crate::say;
use dataverse_tower::{
    shared::{BudgetStatus, LimitSource, Operator},
    store,
};
use serde_json::{Value, json};
use std::fmt::Write;
use tower::BoxError;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The store: sqlite:PATH or redis://HOST
    #[arg(
        long,
        value_name = "URL",
        env = "DATAVERSE_SHARED_BUDGET",
        hide_env_values = true,
        global = true
    )]
    shared: Option<String>,
    /// Only the budget of the application user with this id
    #[arg(long, value_name = "ID", global = true)]
    user: Option<uuid::Uuid>,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Takes an unconfirmed write off the list, and frees its slot
    Resolve { id: String },
    /// Stops all workers from sending
    Hold,
    /// Lifts a hold. A pause that the server has asked for stays
    Release,
    /// Sets the limit for all workers, or with `auto` gives it back to them
    Resize {
        #[arg(value_name = "N|auto", value_parser = parse_limit)]
        limit: Limit,
    },
}

#[derive(Clone, Copy)]
struct Limit(Option<usize>);

fn parse_limit(text: &str) -> Result<Limit, &'static str> {
    let number =
        || text.parse().ok().filter(|&limit| limit > 0).ok_or("give a number from 1, or `auto`");
    if text == "auto" { Ok(Limit(None)) } else { number().map(Some).map(Limit) }
}

pub(crate) async fn run(options: Options) -> Result<(), BoxError> {
    let url = options.shared.as_deref().ok_or("give --shared URL, or DATAVERSE_SHARED_BUDGET")?;
    // Opening it would make the file.
    if let Some(path) = store::sqlite_path(url).filter(|path| !path.exists()) {
        let path = path.display();
        return Err(format!("there is no store at {path}; the first worker makes it").into());
    }
    let operator = Operator::new(store::open(url)?);
    let budgets = async || {
        let mut budgets = operator.status().await?;
        budgets.retain(|budget| options.user.is_none_or(|user| user == budget.scope.user));
        Ok::<_, BoxError>(budgets)
    };
    if let Some(action) = &options.action {
        let mut is_done = false;
        for BudgetStatus { scope, .. } in budgets().await? {
            is_done |= match action {
                Action::Resolve { id } => operator.resolve(scope, id).await?,
                Action::Hold => operator.hold(scope).await.map(|()| true)?,
                Action::Release => operator.release(scope).await.map(|()| true)?,
                Action::Resize { limit } => operator.resize(scope, limit.0).await.map(|()| true)?,
            };
        }
        match action {
            _ if is_done => {}
            Action::Resolve { .. } => return Err("no slot or write has that id".into()),
            _ => {
                return Err(
                    "the store has no such budget; one appears with a worker's first request"
                        .into(),
                );
            }
        }
    }
    let budgets = budgets().await?;
    match options.json {
        true => say(json!({ "budgets": budgets.iter().map(to_json).collect::<Vec<_>>() })),
        false if budgets.is_empty() => say("No worker has used this store yet."),
        false => budgets.iter().try_for_each(|budget| to_text(budget).map(say))?,
    }
    Ok(())
}

fn source_of(budget: &BudgetStatus) -> String {
    match &budget.limit_source {
        LimitSource::Operator => "set by an operator".to_owned(),
        LimitSource::Fixed(worker) => format!("fixed by {worker}"),
        LimitSource::Automatic(Some(worker)) => format!("sized by {worker}"),
        _ => "automatic".to_owned(),
    }
}

fn to_text(budget: &BudgetStatus) -> Result<String, std::fmt::Error> {
    let BudgetStatus { scope, in_use, limit, requests, execution_time, window, .. } = budget;
    let mut text = format!("user {} of organization {}\n", scope.user, scope.organization);
    let strict = if budget.is_strict { "; strict" } else { "" };
    writeln!(text, "  slots        {in_use} of {limit} ({}{strict})", source_of(budget))?;
    let pause = budget.paused_for.map_or("none".to_owned(), |left| format!("{left:.0?} left"));
    writeln!(
        text,
        "  pause        {pause}{}",
        if budget.is_held { "; HELD by an operator" } else { "" }
    )?;
    let of_requests = budget.request_budget.map(|most| format!(" of {most}")).unwrap_or_default();
    let of_time =
        budget.execution_time_budget.map(|most| format!(" of {most:.0?}")).unwrap_or_default();
    writeln!(
        text,
        "  spent        {requests}{of_requests} requests and {execution_time:.0?}{of_time}, in {window:.0?}"
    )?;
    for worker in &budget.workers {
        let waiting = if worker.is_waiting { ", waiting" } else { "" };
        let own = worker.limit.map(|limit| format!(", own limit {limit}")).unwrap_or_default();
        writeln!(
            text,
            "  worker       {}: {} in flight{waiting}{own}, seen {:.0?} ago",
            worker.name, worker.in_flight, worker.silent_for
        )?;
    }
    for slot in &budget.abandoned {
        let until =
            slot.free_in.map_or("until resolved".to_owned(), |left| format!("for {left:.0?}"));
        writeln!(text, "  abandoned    {}: kept {until}", slot.id)?;
    }
    for write in &budget.unconfirmed {
        let (sent, request) =
            (humantime::format_rfc3339_seconds(write.sent), write.request_id.as_deref());
        let others = if write.requests > 1 {
            format!(" and {} more in its batch", write.requests - 1)
        } else {
            String::new()
        };
        writeln!(
            text,
            "  unconfirmed  {}: {}{others} at {sent} by {}, request {}",
            write.id,
            write.operation,
            write.worker,
            request.unwrap_or("without id")
        )?;
    }
    if budget.unconfirmed_dropped > 0 {
        writeln!(
            text,
            "  unconfirmed  {} older ones are no longer listed",
            budget.unconfirmed_dropped
        )?;
    }
    Ok(text)
}

fn to_json(budget: &BudgetStatus) -> Value {
    let workers = budget.workers.iter().map(|worker| {
        json!({
            "name": worker.name, "in_flight": worker.in_flight, "waiting": worker.is_waiting,
            "limit": worker.limit, "silent_seconds": worker.silent_for.as_secs_f64(),
        })
    });
    let abandoned = budget.abandoned.iter().map(|slot| json!({ "id": slot.id, "free_in_seconds": slot.free_in.map(|left| left.as_secs_f64()) }));
    let unconfirmed = budget.unconfirmed.iter().map(|write| json!({
        "id": write.id, "request_id": write.request_id, "operation": write.operation, "requests": write.requests,
        "sent": humantime::format_rfc3339_millis(write.sent).to_string(), "worker": write.worker,
    }));
    json!({
        "organization_id": budget.scope.organization.to_string(),
        "user_id": budget.scope.user.to_string(),
        "in_use": budget.in_use,
        "limit": budget.limit,
        "limit_source": source_of(budget),
        "paused_seconds": budget.paused_for.map(|left| left.as_secs_f64()),
        "held": budget.is_held,
        "strict": budget.is_strict,
        "window_seconds": budget.window.as_secs_f64(),
        "requests": budget.requests,
        "request_budget": budget.request_budget,
        "execution_seconds": budget.execution_time.as_secs_f64(),
        "execution_seconds_budget": budget.execution_time_budget.map(|time| time.as_secs_f64()),
        "workers": workers.collect::<Vec<_>>(),
        "abandoned": abandoned.collect::<Vec<_>>(),
        "unconfirmed": unconfirmed.collect::<Vec<_>>(),
        "unconfirmed_dropped": budget.unconfirmed_dropped,
    })
}
