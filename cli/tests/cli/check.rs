use crate::{run, support::*};
use dataverse_emulator::{Fault, Profile, Standing};
use serde_json::{Value, json};
use std::process::Stdio;
use tokio::io::{AsyncBufReadExt, BufReader};

#[tokio::test]
async fn check_shows_each_identity_and_only_reads() {
    let site = Site::start(Profile::sandbox(), 2).await;
    let (ok, text) = run(&mut site.command("check")).await;
    assert!(ok && site.users.iter().all(|user| text.contains(&user.user_id())), "{text}");

    let report: Value =
        serde_json::from_str(&run(&mut site.command("check --json")).await.1).unwrap();
    let first = &report["identities"][0];
    assert_eq!(
        (&report["ok"], &first["name"], &first["hint"]),
        (&json!(true), &json!("a"), &json!(4))
    );
    assert!(first["requests_left"].as_u64().unwrap() > 7900 && first["latency_ms"].is_number());
    assert!(
        site.emulator
            .calls()
            .iter()
            .all(|call| call.method == "GET" && call.uri.path().ends_with("WhoAmI"))
    );
}

#[tokio::test]
async fn check_names_the_cause_and_the_cure() {
    type Spoil = fn(&Site, String) -> String;
    fn answer_as(site: &Site, user: String, organization: &str) {
        let body =
            json!({ "UserId": user, "BusinessUnitId": user, "OrganizationId": organization })
                .to_string();
        site.emulator
            .inject(Fault::status(200).body("application/json", body).for_user("b").always());
    }
    let cases: [(Spoil, &str); 6] = [
        (|_, text| text + "x", "use the secret's value"),
        (
            |site, text| (site.users[1].set_standing(Standing::SecretExpired), text).1,
            "create a new one",
        ),
        (
            |site, text| (site.users[1].set_standing(Standing::NotAMember), text).1,
            "add it as an application user",
        ),
        (|site, _| site.users[0].connection_string(site.server.url()), "its own app registration"),
        (
            |site, text| {
                (answer_as(site, site.users[1].user_id(), &site.users[1].user_id()), text).1
            },
            "another organization than `a`",
        ),
        (|_, text| text.replace("127.0.0.1", "localhost"), "one environment"),
    ];
    for (spoil, cure) in cases {
        let site = Site::start(Profile::sandbox(), 2).await;
        let identity = spoil(&site, site.users[1].connection_string(site.server.url()));
        for arguments in ["check", "check --json"] {
            let (ok, text) =
                run(site.command(arguments).env("DATAVERSE_CONNECTION_STRING_B", &identity)).await;
            assert!(!ok && text.contains(cure), "{text}");
            assert!(site.users.iter().all(|user| !text.contains(&user.secret())));
            assert_eq!(text.contains(r#""ok":false"#), arguments.ends_with("json"), "{text}");
        }
    }
}

#[tokio::test]
async fn the_variables_that_emulate_prints_work() {
    let mut emulate =
        dvtower().args(["emulate", "--identities", "3"]).stdout(Stdio::piped()).spawn().unwrap();
    let (mut lines, mut script) =
        (BufReader::new(emulate.stdout.take().unwrap()).lines(), String::new());
    while !script.contains("\n#") {
        script += &(lines.next_line().await.unwrap().unwrap() + "\n");
    }
    script += &format!("'{}' check", env!("CARGO_BIN_EXE_dvtower"));
    let (ok, text) =
        run(tokio::process::Command::new("/bin/sh").env_clear().args(["-c", &script])).await;
    assert!(ok && text.matches(": ok").count() == 3, "{text}");
}

#[tokio::test]
async fn a_mistyped_proxy_is_refused_and_not_bypassed() {
    let site = Site::start(Profile::sandbox(), 1).await;
    let (ok, text) = run(site.command("check").env("HTTPS_PROXY", "http://127.0.0.1 :1")).await;
    assert!(!ok && text.contains("HTTPS_PROXY is not the URL of a proxy"), "{text}");
    assert_eq!(site.server.connections(), 0);
}
