//! Reads a whole table through many slots at once.

mod parallel;
mod plan;
mod range;
mod read;

pub(super) use range::IdRange;

use super::{
    Checkpoint, Error, Query, Rows,
    checkpoint::{PagePosition, Position},
    pages::Paging,
};
use crate::OnAdmit;
use futures_util::{FutureExt, Stream, StreamExt, future::BoxFuture};
use http::StatusCode;
use parallel::Parallel;
use plan::Plan;
use read::Source;
use serde::de::DeserializeOwned;
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};
use uuid::Uuid;

/// The rows of a table, in no order. See [`Query::scan`]. The stream ends after an error.
#[must_use = "streams do nothing unless polled"]
pub struct Scan<T> {
    fingerprint: Uuid,
    state: State<T>,
}

enum State<T> {
    Starting(Position, BoxFuture<'static, Result<State<T>, Error>>),
    Parallel(Box<Parallel<T>>),
    InTurn(Box<Rows<T>>),
    Stopped(Position),
}

impl<T: DeserializeOwned + Send + 'static> Scan<T> {
    pub(super) fn new(query: Query, fingerprint: Uuid, position: Result<Position, Error>) -> Self {
        let known = position.clone().unwrap_or(Position::Start);
        let start = async move { start(query, fingerprint, position?).await };
        Self { fingerprint, state: State::Starting(known, start.boxed()) }
    }
}

impl<T> Scan<T> {
    /// Where it has got to, also after an error. From there, [`Query::resume`] gives exactly the
    /// rows that this has not.
    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint::new(self.fingerprint, self.position())
    }

    fn position(&self) -> Position {
        match &self.state {
            State::Starting(position, _) | State::Stopped(position) => position.clone(),
            State::InTurn(rows) => rows.position(),
            State::Parallel(parallel) => match parallel.remaining() {
                ranges if ranges.is_empty() => Position::End,
                ranges => Position::Ranges(ranges),
            },
        }
    }
}

async fn start<T: DeserializeOwned + Send + 'static>(
    query: Query,
    fingerprint: Uuid,
    position: Position,
) -> Result<State<T>, Error> {
    let in_turn = |query: Query, position: PagePosition| {
        State::InTurn(Box::new(query.rows_from(
            fingerprint,
            Ok(Some(position)),
            Paging::Persistent,
        )))
    };
    let (table, page_size) = (query.table().await?, query.preferred_page_size());
    let source =
        Arc::new(Source { query: query.clone(), id_column: table.primary_id_attribute.clone() });
    let parallel =
        |plan, first| State::Parallel(Box::new(Parallel::new(source.clone(), plan, first)));
    match position {
        Position::End => return Ok(State::Stopped(Position::End)),
        Position::Page(position) => return Ok(in_turn(query, position)),
        Position::Ranges(ranges) => return Ok(parallel(Plan::new(ranges, page_size), None)),
        // Rows of an elastic table can share an id, and no order is known for a virtual one.
        Position::Start if !table.is_transactional() => {
            return Ok(in_turn(query, PagePosition::default()));
        }
        Position::Start => {}
    }
    // The first page has a bound already, so a server that refuses ranges does so before any row.
    let first = async {
        let all = source.with_exact_end(&IdRange::default()).await?;
        let mut plan = Plan::new(all.into_iter().collect(), page_size);
        let Some((range, rows)) = plan.next(0, 0) else { return Ok(parallel(plan, None)) };
        let page = source.page(&range, rows, OnAdmit::new(|| {})).await?;
        Ok::<_, Error>(parallel(plan, Some(page)))
    };
    match first.await {
        Err(error)
            if matches!(
                error.status(),
                Some(StatusCode::BAD_REQUEST | StatusCode::NOT_IMPLEMENTED)
            ) =>
        {
            Ok(in_turn(query, PagePosition::default()))
        }
        result => result,
    }
}

impl<T: DeserializeOwned> Stream for Scan<T> {
    type Item = Result<T, Error>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let next = loop {
            match &mut this.state {
                State::Starting(_, start) => match ready!(start.poll_unpin(cx)) {
                    Ok(state) => this.state = state,
                    Err(error) => break Some(Err(error)),
                },
                State::Parallel(parallel) => break ready!(parallel.poll_row(cx)),
                State::InTurn(rows) => break ready!(rows.poll_next_unpin(cx)),
                State::Stopped(_) => break None,
            }
        };
        if let Some(Err(_)) = next {
            this.state = State::Stopped(this.position());
        }
        Poll::Ready(next)
    }
}

impl<T> fmt::Debug for Scan<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scan").finish_non_exhaustive()
    }
}
