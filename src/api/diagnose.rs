//! Works out what a refusal means, where that depends on the request or on its table.

use super::{
    Client, Error, ErrorKind, Key, Options, codes, error::Missing, find, members::binding,
    options::impersonated, prepared::Prepared,
};
use http::{Method, StatusCode, header};
use uuid::Uuid;

/// A row whose absence or presence would explain a 404.
struct Question {
    /// The place of the error that it is about.
    index: usize,
    table: String,
    key: Key,
    /// The navigation property that names the row, unless it is the operation's own.
    lookup: Option<String>,
}

/// Completes each error, which is of the operation beside it.
pub(super) async fn diagnose(
    client: &Client,
    mut errors: Vec<(&Prepared, &mut Error)>,
    options: &Options,
) {
    errors.retain(|(_, error)| error.kind() == ErrorKind::Refused);
    let mut questions = Vec::new();
    for (index, (operation, error)) in errors.iter_mut().enumerate() {
        if error.status() == Some(StatusCode::NOT_FOUND) || error.is_not_found() {
            questions.extend(place_missing_row(client, index, operation, error, options).await);
        } else if operation.is_write() {
            check_rollback(client, operation, error, options).await;
        }
    }

    let rows: Vec<_> = questions.iter().map(|question| (&*question.table, &question.key)).collect();
    let answers = find::locate(client, &rows, options).await;
    for (question, answer) in questions.into_iter().zip(answers) {
        let error = &mut errors[question.index].1;
        match (answer, question.lookup) {
            (Ok(Some(_)), Some(_)) | (Ok(None), None) => {}
            (Ok(None), Some(lookup)) => error.set_missing(Some(Missing::Lookup(lookup))),
            (Ok(Some(row)), None) if row.partition.is_none() => {}
            (Ok(Some(_)), None) => {
                error.set_missing(None);
                error.explain("the row is in a partition; give its `partitionid` in the key");
            }
            (Err(_), _) if error.lookup().is_some() => {}
            (Err(_), _) => error.set_missing(Some(Missing::Unplaced)),
        }
    }
}

/// Decides which row a 404 is about, as far as that can be done without a query.
async fn place_missing_row(
    client: &Client,
    index: usize,
    operation: &Prepared,
    error: &mut Error,
    options: &Options,
) -> Vec<Question> {
    let (request, own) = (&operation.request, operation.rows.own.as_ref());
    let is_elastic = async || {
        own.is_some()
            && client.table(operation.entity_set(), options).await.is_ok_and(|t| t.is_elastic())
    };
    // The code that an elastic table's back end gives a missing row is not documented.
    let has_other_cause = error.code().is_none_or(|code| codes::NO_SUCH_RESOURCE.contains(&code));
    if !error.is_not_found() && (has_other_cause || !is_elastic().await) {
        return Vec::new();
    }

    let is_by_key = error.code() == Some(codes::NO_SUCH_KEY);
    let named = if is_by_key { Vec::new() } else { ids_in(error.message().unwrap_or_default()) };
    let is_named_in = |text: &str| ids_in(text).iter().any(|id| named.contains(id));
    let is_in_path = is_named_in(request.uri().path());
    if !is_in_path && impersonated(request.headers()).is_some_and(|user| named.contains(&user)) {
        error.set_missing(None);
        error.explain("the impersonated user does not exist");
        return Vec::new();
    }
    if operation.rows.iter().any(|row| row.stand_in.is_some_and(|id| named.contains(&id))) {
        error.explain("no row has the key that was given");
    }

    let needs_own_row =
        request.method() != Method::PATCH || request.headers().contains_key(header::IF_MATCH);
    let own = own.filter(|own| {
        needs_own_row && (is_in_path || named.is_empty() && !(is_by_key && own.key.id().is_some()))
    });
    let mut questions = Vec::new();
    for (lookup, url) in operation.values().iter().filter_map(binding) {
        let Some((table, key)) = Key::parse_reference(&url) else { continue };
        let may_be_meant =
            if is_by_key { key.id().is_none() } else { named.is_empty() || is_named_in(&url) };
        if may_be_meant && !is_in_path {
            questions.push(Question { index, table, key, lookup: Some(lookup.to_owned()) });
        }
    }
    if own.is_none() && (questions.len() == 1 || !named.is_empty()) {
        let lookup = questions.pop().and_then(|question| question.lookup);
        error.set_missing(Some(lookup.map_or(Missing::Unplaced, Missing::Lookup)));
        return Vec::new();
    }
    error.set_missing(Some(if own.is_some() { Missing::OwnRow } else { Missing::Unplaced }));
    // An id alone misses a row that is in a partition.
    if let Some(own) = own.filter(|own| own.key.id().is_some())
        && is_elastic().await
    {
        questions.push(Question {
            index,
            table: own.table.clone(),
            key: own.key.clone(),
            lookup: None,
        });
    }
    questions
}

async fn check_rollback(
    client: &Client,
    operation: &Prepared,
    error: &mut Error,
    options: &Options,
) {
    if !error.may_follow_write() || !operation.writes_one_row() {
        return;
    }
    match client.table(operation.entity_set(), options).await {
        Ok(table) if table.is_transactional() => error.confirm_rollback(),
        Ok(_) => error.set_unknown("its table has no transactions, so the row may be written"),
        Err(_) => error.set_unknown("its table may have no transactions, and could not be read"),
    }
}

fn ids_in(text: &str) -> Vec<Uuid> {
    let words = text.split(|c: char| !c.is_ascii_hexdigit() && c != '-');
    words.filter_map(|word| word.parse().ok()).collect()
}
