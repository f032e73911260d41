use crate::support::*;
use dataverse_emulator::Emulator;
use dataverse_tower::{Config, ConfigError};
use std::fs;

const CLEAN: &str = r#"# Büro Zürich
url = "https://contoso.crm.dynamics.com"
shared_budget = "sqlite:budget.db"

[identities.a]
client_id = "1"
client_secret = { file = "secret.txt" }

[identities.b]
connection_string.file = "string.txt"
"#;

fn read_as(
    save: impl Fn(&str) -> Vec<u8>,
    text: &str,
) -> (Result<Config, ConfigError>, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let string = "Url=https://contoso.crm.dynamics.com;ClientId=2;ClientSecret=hunter2\n";
    for (name, text) in
        [("dvtower.toml", text), ("secret.txt", "hunter1\n"), ("string.txt", string)]
    {
        fs::write(folder.path().join(name), save(text)).unwrap();
    }
    (Config::from_file(folder.path().join("dvtower.toml")), folder)
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    type Save<'a> = &'a dyn Fn(&str) -> Vec<u8>;
    let ways: [Save<'_>; 5] = [
        &|text| text.into(),
        &|text| text.trim_end().into(),
        &|text| windows(text).into(),
        &|text| windows(text).encode_utf16().flat_map(u16::to_le_bytes).collect(),
        &|text| text.chars().map(|latin1| latin1 as u8).collect(),
    ];
    for save in ways {
        let (config, folder) = read_as(save, CLEAN);
        let config = config.unwrap();
        let expected = ["1;Secret=hunter1", "2;Secret=hunter2"].map(|rest| {
            format!("Url=https://contoso.crm.dynamics.com;ClientId={rest}").parse().unwrap()
        });
        assert_eq!(config.identities.into_values().collect::<Vec<_>>(), expected);
        assert_eq!(
            config.shared_budget,
            Some(format!("sqlite:{}", folder.path().join("budget.db").display()))
        );
    }
}

#[test]
fn a_mistake_is_named_with_its_line_and_without_any_secret() {
    for (old, new, expected) in [
        ("shared_budget", "shared", "line 3: unknown field `shared`"),
        ("client_id", "clientid", "line 6: unknown field `clientid`"),
        ("{ file =", "{ path =", "line 7: unknown field `path`"),
        (r#"{ file = "secret.txt" }"#, r#""hunter1""#, "line 7: expected { env"),
        (r#"{ file = "secret.txt" }"#, "hunter1", "line 7: "),
        (r#"file = "secret.txt""#, r#"env = "hunter2""#, "line 7: the variable is not set"),
        ("secret.txt", "hunter2", "line 7: the file cannot be read: No such file"),
        ("contoso.crm", "sandbox.crm", "not for the file's `url`"),
        ("https://", "http://", "line 2: the URL must start with https://"),
        ("client_id = \"1\"", "", "line 5: an identity needs client_id"),
        (
            "[identities.b]\nconnection_string.file = \"string.txt\"",
            "[identities]\nb = \"Secret=hunter2\"",
            "line 10: expected a table",
        ),
        ("# Büro", &"#".repeat(2_000_000), "limit of 1 MiB"),
    ] {
        let error =
            read_as(|text| text.into(), &CLEAN.replace(old, new)).0.unwrap_err().to_string();
        assert!(
            error.contains(expected) && error.contains("dvtower.toml") && !error.contains("hunter"),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_changes_the_identities_or_nothing() {
    let emulator = Emulator::default();
    let (builder, users) = with_users(in_process(&emulator), &emulator, &["a", "b"]);
    let (dataverse, third) = (builder.build().unwrap(), emulator.add_user("c"));
    let reload = async |identities: &[(&str, &dataverse_emulator::AppUser, &str)]| {
        let variable = |(name, user, url): &(&str, &dataverse_emulator::AppUser, &str)| {
            (format!("X_CONNECTION_STRING_{name}"), user.connection_string(url))
        };
        dataverse.reload(&Config::from_vars("X", identities.iter().map(variable)).unwrap()).await
    };
    let signed_in = async || {
        let identities = dataverse.warm_up().await.unwrap().into_iter();
        let mut pairs: Vec<_> =
            identities.map(|one| (one.identity.to_string(), one.user_id.to_string())).collect();
        pairs.sort();
        pairs
    };
    let (url, before) = (&*emulator.url(), signed_in().await);
    assert!(
        reload(&[("a", &third, url), ("b", &users[1], "https://elsewhere.test")]).await.is_err()
    );
    assert!(reload(&[("a", &third, url), ("b", &third, url)]).await.is_err());
    let wrong = third.connection_string(url).replace(&third.secret(), "wrong");
    let wrong = Config::from_vars("X", [("X_CONNECTION_STRING_a".to_owned(), wrong)]).unwrap();
    let error = dataverse.reload(&wrong).await.unwrap_err().to_string();
    assert!(error.contains("`a`") && error.contains("secret is wrong"), "{error}");
    assert_eq!(signed_in().await, before);

    reload(&[("a", &users[1], url), ("b", &users[0], url)]).await.unwrap();
    assert_eq!(
        signed_in().await,
        [("a".into(), users[1].user_id()), ("b".into(), users[0].user_id())]
    );
    reload(&[("c", &users[0], url), ("d", &third, url)]).await.unwrap();
    assert_eq!(
        signed_in().await,
        [("c".into(), users[0].user_id()), ("d".into(), third.user_id())]
    );
}

#[test]
fn root_certificates_are_found_beside_the_file() {
    let (config, folder) =
        read_as(|text| text.into(), &format!("ssl_cert_file = 'ca.pem'\n{CLEAN}"));
    assert_eq!(config.unwrap().ssl_cert_file, Some(folder.path().join("ca.pem")));
}
