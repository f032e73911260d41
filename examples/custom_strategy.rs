//! A balancing strategy of your own: keep one identity in reserve.

mod support;

use dataverse_tower::{
    Body, Receipt,
    balance::{Candidate, Candidates, Strategy},
};
use futures_util::future::try_join_all;
use std::collections::BTreeMap;
use support::Demo;
use tower::BoxError;

/// Uses the named identity only while every other one is paused or full.
struct InReserve(&'static str);

impl Strategy for InReserve {
    fn pick<'a>(&mut self, free: Candidates<'a>) -> Option<Candidate<'a>> {
        free.min_by_key(|identity| {
            (identity.name() == self.0, identity.in_flight(), identity.last_turn())
        })
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let demo = Demo::start().await?;
    let dataverse =
        demo.builder(&["a", "b", "spare"]).strategy(InReserve("spare")).concurrency(8).build()?;
    dataverse.warm_up().await?;

    let create = async |_| {
        let request = http::Request::post("/api/data/v9.2/accounts")
            .header("content-type", "application/json")
            .body(Body::from(r#"{"name":"Contoso"}"#))?;
        Ok::<_, BoxError>(dataverse.send(request).await?)
    };
    for at_once in [10, 150] {
        let responses = try_join_all((0..at_once).map(create)).await?;
        let mut served = BTreeMap::new();
        for identity in
            responses.iter().filter_map(|r| r.extensions().get().and_then(Receipt::identity))
        {
            *served.entry(identity).or_insert(0) += 1;
        }
        println!("{at_once} calls at once were served by {served:?}.");
        assert_eq!(served.contains_key("spare"), at_once > 16);
    }
    demo.expect_accounts(160)
}
