use crate::{run, support::*};
use dataverse_emulator::{Cost, Fault, Profile, Switch};
use serde_json::{Value, json};

/// Has a row of its own, which no check may touch.
async fn site() -> Site {
    let site = Site::start(Profile::sandbox(), 2).await;
    site.emulator.set_cost(|_| Cost::millis(0));
    site.emulator
        .add_rows("accounts", [json!({"name": "Secret Ltd", "accountnumber": "1"})])
        .unwrap();
    site
}

/// Returns whether it succeeded, and its report.
async fn check(site: &Site, options: &str) -> (bool, Value) {
    let before = site.emulator.rows("accounts");
    let output =
        site.command(&format!("check --conformance --json {options}")).output().await.unwrap();
    assert_eq!(site.emulator.rows("accounts"), before);
    (output.status.success(), serde_json::from_slice(&output.stdout).unwrap())
}

fn checks_that_are<'a>(result: &str, report: &'a Value) -> Vec<&'a str> {
    let checks = report["conformance"]["checks"].as_array().unwrap().iter();
    checks
        .filter(|check| check["result"] == result)
        .map(|check| check["name"].as_str().unwrap())
        .collect()
}

#[tokio::test]
async fn it_writes_nothing_until_it_is_told_yes() {
    let site = site().await;
    let (ok, text) = run(&mut site.command("check --conformance")).await;
    assert!(
        !ok && text.contains("creates up to 40 rows in `accounts`") && text.contains("--yes"),
        "{text}"
    );
    assert!(site.emulator.calls().iter().all(|call| call.method == "GET"));
}

#[tokio::test]
async fn the_emulator_is_as_assumed_and_the_check_keeps_to_its_plan() {
    let site = site().await;
    site.emulator.switch_on(Switch::StrictBatches);
    let (ok, report) = check(&site, "--yes").await;
    assert_eq!((ok, checks_that_are("as_assumed", &report).len()), (true, 14), "{report}");

    let calls = site.emulator.calls();
    let on_rows = |call: &&dataverse_emulator::Call| {
        ["accounts", "$batch"].iter().any(|part| call.uri.path().contains(part))
    };
    let calls: Vec<_> = calls.iter().filter(on_rows).collect();
    let deletes = calls.iter().filter(|call| call.method == "DELETE").count();
    assert!(calls.len() <= 120 && deletes <= 40, "{} and {deletes}", calls.len());
    assert!(calls.iter().all(|call| call.is_from("a")));
    let text = report.to_string();
    assert!(!text.contains("Secret") && !text.contains(&site.users[0].secret()));

    let (ok, report) = check(&site, "--yes --table contacts").await;
    assert_eq!((ok, checks_that_are("skipped", &report)), (true, vec!["key-spelling", "odd-keys"]));
    assert!(site.emulator.rows("contacts").is_empty());
}

#[tokio::test]
async fn each_switch_shows_as_its_own_difference() {
    let cases = Switch::ALL.iter().map(async |&switch| {
        let expected: &[&str] = match switch {
            Switch::BatchesContinue => &["batch-stops"],
            Switch::BatchesStop => &["batch-continues"],
            Switch::PartialChangeSets => &["change-set"],
            Switch::IgnoredPartHeaders => &["part-headers"],
            Switch::InheritedPartHeaders => &["batch-headers"],
            Switch::ReversedBulkIds => &["bulk-writes"],
            Switch::PartialBulkMessages => &["bulk-rollback"],
            Switch::GenericBulkErrors => &["bulk-errors"],
            Switch::ExactKeys => &["key-spelling"],
            Switch::OddKeysInUrls => &["odd-keys"],
            Switch::TextIdOrder => &["id-order"],
            Switch::NoIdRanges => &["id-ranges"],
            Switch::NoIn => &["in"],
            Switch::StateOnCreate => &["state-on-create"],
            _ => &[],
        };
        let site = site().await;
        site.emulator.switch_on(switch);
        let (ok, report) = check(&site, "--yes").await;
        assert_eq!(
            (ok, &checks_that_are("differs", &report)[..]),
            (expected.is_empty(), expected),
            "{switch:?}: {report}"
        );
        assert_eq!(checks_that_are("as_assumed", &report).len(), 14 - expected.len());
    });
    futures_util::future::join_all(cases).await;
}

#[tokio::test]
async fn a_lost_answer_is_no_difference_and_leaves_no_row() {
    let site = site().await;
    site.emulator
        .inject(Fault::reset().after_commit().when(|call| call.uri.path().ends_with("$batch")));
    let (ok, report) = check(&site, "--yes").await;
    assert_eq!((ok, checks_that_are("failed", &report)), (false, vec!["batch-stops"]));
    assert!(checks_that_are("differs", &report).is_empty());
}

#[tokio::test]
async fn a_failure_of_the_server_is_neither_a_difference_nor_a_confirmation() {
    let site = site().await;
    site.emulator.inject(Fault::deadlock().in_batch().always());
    let refusal = Fault::error(400, "0x80040265", "No.");
    site.emulator.inject(refusal.when(|call| call.uri.path().ends_with("Multiple")).always());
    let (ok, report) = check(&site, "--yes").await;
    assert_eq!((ok, checks_that_are("failed", &report).len()), (false, 8), "{report}");
    assert_eq!(checks_that_are("as_assumed", &report).len(), 6);
}

#[tokio::test]
async fn a_user_who_cannot_delete_leaves_one_row_and_is_told() {
    let site = site().await;
    let refusal = Fault::error(403, "0x80040220", "Secret Ltd may not be deleted");
    site.emulator.inject(refusal.when(|call| call.method == "DELETE").always());
    let (ok, text) = run(&mut site.command("check --conformance --yes --json")).await;
    assert!(
        !ok && text.contains("cannot delete a row") && text.contains("1 rows may be left"),
        "{text}"
    );
    assert!(!text.contains("Secret") && site.emulator.rows("accounts").len() == 2);
}
