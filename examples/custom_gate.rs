//! Two rules of your own: two solution imports at a time for each identity, and no background work
//! in office hours. It runs on a virtual clock, so that a day passes in a moment.

use dataverse_emulator::{Emulator, Fault};
use dataverse_tower::{
    AttemptTimeout, Body, Dataverse, Priority, Transport,
    gate::{Attempt, Closed, Gate, GateContext, IdentityId, IdentityView, RequestHead, Severity},
};
use futures_util::future::try_join_all;
use http::Request;
use std::{collections::HashMap, time::Duration};
use tokio::time::{Instant, sleep};
use tower::BoxError;

const HOUR: u64 = 3600;

#[derive(Default)]
struct TwoImportsEach {
    running: HashMap<IdentityId, usize>,
}

impl Gate for TwoImportsEach {
    fn applies_to(&self, request: &RequestHead<'_>) -> bool {
        request.uri.path().ends_with("/ImportSolution")
    }

    fn check(
        &mut self,
        identity: IdentityView<'_>,
        _: Priority,
        _: &mut GateContext,
    ) -> Result<(), Closed> {
        match self.running.get(&identity.id()) {
            Some(2..) => Err(Closed::new(Severity::Full, "two solution imports are running")),
            _ => Ok(()),
        }
    }

    fn on_admit(&mut self, attempt: &Attempt) {
        *self.running.entry(attempt.identity).or_default() += 1;
    }

    fn on_release(&mut self, attempt: &Attempt) {
        *self.running.entry(attempt.identity).or_default() -= 1;
    }
}

struct OfficeHours {
    /// Some midnight in the past. A real program asks its time zone for the time of day.
    midnight: Instant,
}

impl Gate for OfficeHours {
    fn applies_to(&self, request: &RequestHead<'_>) -> bool {
        request.priority() == Priority::Background
    }

    fn check(
        &mut self,
        _: IdentityView<'_>,
        _: Priority,
        cx: &mut GateContext,
    ) -> Result<(), Closed> {
        let elapsed = (cx.now() - self.midnight).as_secs();
        let (today, time_of_day) = (elapsed - elapsed % (24 * HOUR), elapsed % (24 * HOUR));
        if !(9 * HOUR..17 * HOUR).contains(&time_of_day) {
            return Ok(());
        }
        let evening = self.midnight + Duration::from_secs(today + 17 * HOUR);
        Err(Closed::new(Severity::Held, "background work waits for the evening").until(evening))
    }
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> Result<(), BoxError> {
    let (emulator, midnight) = (Emulator::default(), Instant::now());
    let import = Fault::status(204).delayed(Duration::from_secs(HOUR / 2));
    emulator.inject(import.when(|call| call.uri.path().ends_with("/ImportSolution")).always());
    let url = emulator.url();
    let dataverse = Dataverse::builder()
        .connection_string("a", &emulator.add_user("a").connection_string(&url))
        .authority_host(&url)
        .transport(Transport::new(emulator))
        .gate(TwoImportsEach::default())
        .gate(OfficeHours { midnight })
        .build()?;

    let send = async |request: http::request::Builder| {
        let response = dataverse.send(request.body(Body::empty())?).await?;
        assert!(response.status().is_success());
        let minutes = midnight.elapsed().as_secs() / 60;
        Ok::<_, BoxError>(format!("{:02}:{:02}", minutes / 60, minutes % 60))
    };
    let read = || Request::get("/api/data/v9.2/accounts");
    let import = || {
        let timeout = AttemptTimeout(Duration::from_secs(HOUR));
        Request::post("/api/data/v9.2/ImportSolution").extension(timeout)
    };

    sleep(Duration::from_secs(9 * HOUR)).await;
    let (imports, background, normal) = tokio::try_join!(
        try_join_all((0..6).map(|_| send(import()))),
        send(read().extension(Priority::Background)),
        send(read()),
    )?;
    println!("At 09:00 came six imports of half an hour, a background read and a normal one.");
    println!("The imports ended at {imports:?}.");
    println!("The normal read ended at {normal}, and the background one at {background}.");
    assert_eq!(imports, ["09:30", "09:30", "10:00", "10:00", "10:30", "10:30"]);
    assert_eq!([normal, background], ["09:00", "17:00"]);
    Ok(())
}
