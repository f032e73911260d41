use crate::{run, support::*};
use dataverse_emulator::{Column, Emulator, Profile, Table};
use dataverse_tower::{Config, Dataverse};
use serde_json::json;
use std::process::Stdio;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
};

/// The running emulator, and the variables that it has printed.
async fn emulate(site: &Site, options: &str) -> (Child, Vec<(String, String)>) {
    let mut process =
        site.command(&format!("emulate {options}")).stdout(Stdio::piped()).spawn().unwrap();
    let (mut lines, mut variables) =
        (BufReader::new(process.stdout.take().unwrap()).lines(), Vec::new());
    while let Some((name, value)) = lines.next_line().await.unwrap().unwrap().split_once("='") {
        variables.push((name.replace("export ", ""), value.trim_end_matches('\'').to_owned()));
    }
    (process, variables)
}

#[tokio::test]
async fn a_saved_schema_is_served_as_it_was_read() {
    let site = Site::start(Profile::sandbox(), 1).await;
    let orders =
        (Table::new("new_order", "new_orders").with_system_columns().with_change_tracking())
            .column("new_number", Column::Text(20))
            .column("new_scan", Column::File)
            .column("new_due", Column::Date)
            .choice("new_terms", [(1, "Net \"30\""), (2, "Förskott")])
            .lookup("new_customer", "new_Customer", "accounts", "new_account_orders")
            .alternate_key(["new_number"]);
    site.emulator.add_table(orders);
    site.emulator.add_table(Table::new("new_log", "new_logs").elastic().without_bulk_messages());
    const SAVE: &str = "schema new_orders new_log account contact task systemuser Account";
    assert_eq!(
        run(&mut site.command(&format!("{SAVE} --out saved.json"))).await,
        (true, String::new())
    );
    let saved = std::fs::read_to_string(site.path("saved.json")).unwrap();

    // As PowerShell's `>` would save it.
    let wide = format!("\u{feff}{}", saved.replace('\n', "\r\n"));
    std::fs::write(
        site.path("wide.json"),
        wide.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    )
    .unwrap();
    let (_emulator, variables) = emulate(&site, "--schema wide.json").await;
    assert_eq!(run(dvtower().args(SAVE.split(' ')).envs(variables)).await, (true, saved.clone()));

    let copy = Emulator::default();
    copy.add_schema(&saved).unwrap();
    copy.add_rows(
        "accounts",
        [json!({"new_account_orders": [{"new_number": "1", "new_terms": 2}]})],
    )
    .unwrap();
    assert_eq!(copy.rows("new_orders")[0]["statuscode"], 1);
    assert!(copy.add_rows("new_orders", [json!({"new_number": "1"})]).is_err());
}

#[tokio::test]
async fn mistakes_are_named_and_no_file_is_left() {
    let site = Site::start(Profile::sandbox(), 1).await;
    site.write("broken.json", r#"{"format": 1, "tables": [{"nmae": 1}]}"#);
    for (arguments, cause) in [
        (
            "schema account new_nothing --out saved.json",
            "no table has the logical name or entity set `new_nothing`",
        ),
        ("emulate --schema broken.json", "broken.json: not a schema file: unknown field `nmae`"),
        ("emulate --fault 503,every=0", "`every` needs a whole number"),
        ("emulate --fault 99", "`99` is no kind of fault"),
    ] {
        let (ok, text) = run(&mut site.command(arguments)).await;
        assert!(!ok && text.contains(cause), "{text}");
    }
    assert!(!site.path("saved.json").exists());
}

#[tokio::test]
async fn faults_strike_the_requests_that_they_name() {
    let site = Site::start(Profile::sandbox(), 0).await;
    let (_emulator, variables) =
        emulate(&site, "--fault 502,every=3,method=post,path=tasks,after-commit").await;
    let config = Config::from_vars("DATAVERSE", variables).unwrap();
    let client = Dataverse::builder().config(config).build().unwrap().client();
    let mut created = Vec::new();
    for table in ["tasks", "accounts", "tasks", "tasks", "tasks", "tasks", "tasks"] {
        created.push(client.create(table, &json!({})).await.is_ok());
    }
    assert_eq!(created, [true, true, true, false, true, true, false]);
    let tasks = futures_util::StreamExt::count(client.query("tasks").rows::<serde_json::Value>());
    assert_eq!(tasks.await, 6);
}
