//! Bulk jobs that follow each other on one table, and a model of what the table may then hold.

use crate::world::World;
use dataverse_emulator::{Column, Table};
use dataverse_tower::{
    Body,
    api::Key,
    bulk::{Change, Mode, Outcome, Row, Status, derive_id},
};
use fastrand::Rng;
use futures_util::{StreamExt, stream};
use http::Request;
use serde_json::json;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};
use tokio::time::sleep;
use tower::ServiceExt;

const JOB: &str = "simulation";

/// Longer than any scripted delay, so that a job's lost calls have ended before the next begins.
const BETWEEN_JOBS: Duration = Duration::from_secs(25);

/// A row's `name`, or `None` if the row does not exist.
type State = Option<String>;

#[derive(Default)]
pub(crate) struct Model {
    /// The states that each row may be in, by its number. A row that is not here does not exist.
    states: BTreeMap<usize, BTreeSet<State>>,
    /// The ids of the rows that a user has put a note on. No job gives that column a value.
    noted: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Naming {
    SourceKey,
    AlternateKey,
    /// The first half of the input by one, and the second by the other.
    Both,
}

pub(crate) async fn run(world: &World, mut rng: Rng) -> Model {
    let is_elastic = rng.u8(..4) == 0;
    let table = (Table::new("item", "items").column("name", Column::Text(20)))
        .column("code", Column::Text(20))
        .column("note", Column::Text(20));
    world.emulator.add_table(match rng.u8(..3) {
        0 if is_elastic => table.elastic().with_bare_error_codes(),
        1 if is_elastic => table.elastic().with_read_lag(Duration::from_secs(3)),
        _ if is_elastic => table.elastic(),
        0 => table.alternate_key(["code"]).without_bulk_messages(),
        _ => table.alternate_key(["code"]),
    });
    let namings = [Naming::SourceKey, Naming::SourceKey, Naming::AlternateKey, Naming::Both];
    let naming = if is_elastic { Naming::SourceKey } else { rng.choice(namings).unwrap() };
    let count = rng.choice([0, 10, 60, 150]).unwrap();

    let mut model = Model::default();
    for round in 0..if count == 0 { 0 } else { rng.usize(1..=3) } {
        let modes = [Mode::Create, Mode::Upsert, Mode::Create, Mode::Update, Mode::Delete];
        let mode = match rng.choice(&modes[..if round == 0 { 2 } else { 5 }]).unwrap() {
            Mode::Create if naming != Naming::SourceKey => Mode::Upsert,
            mode => *mode,
        };
        if round > 0 {
            sleep(BETWEEN_JOBS).await;
            model.check(world);
            model.edit(world, &mut rng).await;
            // The first job's faults are used up by now.
            for _ in 0..rng.usize(..4) {
                world.emulator.inject(crate::chaos::fault(&mut rng).times(rng.usize(1..3)));
            }
        }
        let input = input(count, &mut rng);
        let rows = input.iter().enumerate().map(|(index, (number, name))| {
            let is_by_key =
                naming == Naming::AlternateKey || naming == Naming::Both && index > count / 2;
            row(*number, name, is_by_key, is_elastic)
        });
        let writer = world.workers[0].client().bulk("items", mode).job_id(JOB);
        let writer = if round == 1 { writer.skip_unchanged() } else { writer };
        let Ok(job) = writer.write(stream::iter(rows)).await else { break };
        let mut outcomes: Vec<_> = job.collect().await;
        outcomes.sort_by_key(|outcome| outcome.index);
        assert!(outcomes.iter().map(|o| o.index).eq(0..count as u64), "one outcome for each row");
        for (outcome, (number, name)) in outcomes.iter().zip(input) {
            // An id misses a row that was made under its alternate key, with an id of the server's.
            let may_miss = naming == Naming::Both && outcome.id.is_some();
            model.apply(number, mode, name, outcome, may_miss);
        }
    }
    model
}

/// The number and the name of each row. Some numbers repeat, and some names are too long.
fn input(count: usize, rng: &mut Rng) -> Vec<(usize, String)> {
    let rows = (0..count).map(|index| {
        let number = if rng.u8(..5) == 0 { rng.usize(..count) } else { index };
        let name = match rng.u8(..60) {
            0 => "x".repeat(500),
            1..20 => format!("variant {}", rng.u8(..3)),
            _ => format!("row {number}"),
        };
        (number, name)
    });
    rows.collect()
}

fn code(number: usize) -> String {
    if number.is_multiple_of(3) { format!("INV/24/{number}") } else { format!("INV-{number}") }
}

fn row(number: usize, name: &str, is_by_key: bool, is_elastic: bool) -> Row {
    let mut values = json!({ "name": name, "code": code(number) });
    if is_elastic {
        values["partitionid"] = (number % 2).to_string().into();
    }
    let row = Row::new(&values);
    if is_by_key { row.key(Key::new("code", code(number))) } else { row.source_key(number) }
}

impl Model {
    fn states(&mut self, number: usize) -> &mut BTreeSet<State> {
        self.states.entry(number).or_insert_with(|| [None].into())
    }

    /// Narrows the row's states to those that `outcome` can be true of, and moves them on.
    fn apply(
        &mut self,
        number: usize,
        mode: Mode,
        name: String,
        outcome: &Outcome,
        may_miss: bool,
    ) {
        assert!(outcome.id.is_none_or(|id| id == derive_id(JOB, &number.to_string())));
        let wanted = (mode != Mode::Delete).then_some(name);
        let can_write = |before: &State| match mode {
            Mode::Create => before.is_none(),
            Mode::Update => before.is_some(),
            Mode::Upsert | Mode::Delete => true,
        };
        let states = self.states(number);
        let after = states.iter().flat_map(|before| {
            let (same, written) = (Some(before.clone()), can_write(before).then(|| wanted.clone()));
            let unchanged =
                same.clone().filter(|_| *before == wanted || may_miss && wanted.is_none());
            match (&outcome.status, outcome.change) {
                (Status::Written { already: true }, _) => [unchanged, None],
                (Status::Written { .. }, Some(Change::Created)) => {
                    [written.filter(|_| before.is_none()), None]
                }
                (Status::Written { .. }, Some(_)) => [written.filter(|_| before.is_some()), None],
                (Status::Written { .. }, None) => [written, unchanged],
                (Status::Unknown(_), _) => [written, same],
                (Status::Rejected(error), _)
                    if mode == Mode::Create && error.is_duplicate_key() =>
                {
                    // The row cannot be compared if the read for it is refused.
                    let differs = error.to_string().contains("differs");
                    [same.filter(|_| before.is_some() && !(differs && *before == wanted)), None]
                }
                (Status::Rejected(_) | Status::NotAttempted(_), _) => [same, None],
            }
        });
        let after: BTreeSet<_> = after.flatten().collect();
        assert!(
            !after.is_empty(),
            "{mode:?} of {wanted:?} as row {number}, which was {states:?}: {outcome:?}"
        );
        *states = after;
    }

    /// The table must be in one of the modelled states, which is then the only one.
    pub(crate) fn check(&mut self, world: &World) {
        let mut stored = BTreeMap::new();
        for row in world.emulator.rows("items") {
            let code = row["code"].as_str().expect("a row has lost its code").to_owned();
            let name = row["name"].as_str().map(String::from);
            let was_noted = self.noted.contains(row["itemid"].as_str().unwrap());
            assert!(!was_noted || row["note"] == "edited", "{row} has lost its note");
            assert!(stored.insert(code, name).is_none(), "{row} is there twice");
        }
        for (&number, states) in &mut self.states {
            let state = stored.remove(&code(number)).flatten();
            assert!(
                states.contains(&state),
                "row {number} is {state:?}, and not one of {states:?}"
            );
            *states = [state].into();
        }
        assert!(stored.is_empty(), "nobody wrote {stored:?}");
    }

    /// Renames some rows as a user would, past the stack.
    async fn edit(&mut self, world: &World, rng: &mut Rng) {
        for row in world.emulator.rows("items").iter().filter(|_| rng.u8(..8) == 0) {
            let url = format!("/api/data/v9.2/items({})", row["itemid"].as_str().unwrap());
            let mut values = json!({ "name": "edited", "note": "edited" });
            if let Some(partition) = row.get("partitionid") {
                values["partitionid"] = partition.clone();
            }
            let request = Request::patch(url)
                .header("authorization", format!("Bearer {}", world.editor.token()))
                .header("content-type", "application/json")
                .header("if-match", "*")
                .body(Body::from(values.to_string()));
            // A fault can strike this too, so the table is what says whether it worked.
            let edit = world.emulator.clone().oneshot(request.unwrap());
            let _ = tokio::time::timeout(BETWEEN_JOBS, edit).await;
        }
        sleep(BETWEEN_JOBS).await;
        let rows = world.emulator.rows("items");
        let noted = rows.iter().filter(|row| row["note"] == "edited");
        self.noted = noted.map(|row| row["itemid"].as_str().unwrap().to_owned()).collect();
        let edited = rows.iter().filter(|row| row["name"] == "edited");
        let edited: BTreeSet<_> =
            edited.map(|row| row["code"].as_str().unwrap().to_owned()).collect();
        for (_, states) in
            self.states.iter_mut().filter(|(number, _)| edited.contains(&code(**number)))
        {
            *states = [Some("edited".to_owned())].into();
        }
    }
}
