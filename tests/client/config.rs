use dataverse_emulator::Emulator;
use dataverse_tower::{Config, ConnectionString, Dataverse, Transport};

const URL: &str = "https://dataverse.test";

/// The client id and secret that Entra receives for `text`.
async fn sent_for(text: &str) -> (String, String) {
    let emulator = Emulator::default();
    let builder =
        Dataverse::builder().transport(Transport::new(emulator.clone())).authority_host(URL);
    builder.connection_string("a", text).build().unwrap().warm_up().await.unwrap_err();
    let form = String::from_utf8(emulator.token_requests()[0].body.to_vec()).unwrap();
    let form = reqwest::Url::parse(&format!("{URL}?{form}")).unwrap();
    let field = |name| form.query_pairs().find(|(key, _)| key == name).unwrap().1.into_owned();
    (field("client_id"), field("client_secret"))
}

fn refusal(text: &str) -> String {
    text.parse::<ConnectionString>().unwrap_err().to_string()
}

#[tokio::test(start_paused = true)]
async fn connection_strings_are_parsed_exactly() {
    for (text, secret) in [
        (format!("AuthType=ClientSecret;Url={URL};ClientId=id;ClientSecret='a;b=c''d'"), "a;b=c'd"),
        (format!(r#"Url={URL};ClientId=id;ClientSecret=" a""b'; ";"#), r#" a"b'; "#),
        (format!("authtype=clientsecret;SERVICEURI={URL}/;appid=id;secret=a=b'c+%&~"), "a=b'c+%&~"),
        (
            format!(
                " Service Uri = {URL} ; ApplicationId = 'id' ;; Secret = s ; LoginPrompt=Never"
            ),
            "s",
        ),
        (format!("\u{feff}Server={URL};\r\nUnknown=1;\r\nAppId=id;\r\nSecret=s\r\n"), "s"),
        (
            format!(
                "Server=https://other.test;ServiceUri=;Url={URL}/api/data/v9.2/;AppId=x;ClientId=id;Secret=s"
            ),
            "s",
        ),
    ] {
        assert_eq!(sent_for(&text).await, ("id".to_owned(), secret.to_owned()), "{text}");
    }
}

#[test]
fn a_malformed_one_gets_advice_and_shows_no_piece_of_the_secret() {
    let head = format!("AuthType=ClientSecret;Url={URL};ClientId=id");
    for (text, advice) in [
        (format!("{head};ClientSecret=zq1;zq2=zq3'zq4"), "put it in quotes"),
        (format!("ClientSecret=zq1;zq2;{head}"), "put it in quotes"),
        (format!("{head};ClientSecret='zq1;zq2"), "never closed"),
        (format!("{head};ClientSecret='zq1'zq2'"), "twice"),
        (format!("\"{head};ClientSecret=zq1\""), "no quotes around the whole"),
        (format!("{head};ClientSecret zq1"), "key=value"),
        (format!("Url={URL} ClientSecret=zq1;ClientId=id;Secret=zq2"), "must look like"),
        ("Url=https://user:zq1@dataverse.test;ClientId=id;Secret=zq2".to_owned(), "must look like"),
        ("Url=dataverse.test;ClientId=id;Secret=zq1".to_owned(), "must look like"),
        ("Url=http://dataverse.test;ClientId=id;Secret=zq1".to_owned(), "loopback"),
        (format!("AuthType=OAuth;Url={URL};Password=zq1"), "AuthType=ClientSecret"),
        (head.clone(), "no ClientSecret"),
        (String::new(), "no Url"),
    ] {
        let message = refusal(&text);
        assert!(message.contains(advice) && !message.contains("zq"), "{text}: {message}");
    }
}

#[test]
fn any_secret_survives_quoting_and_no_text_panics_the_parser() {
    let mut rng = fastrand::Rng::with_seed(1);
    let parse =
        |secret: &str| format!("Url={URL};ClientId=id;Secret={secret}").parse::<ConnectionString>();
    for _ in 0..5000 {
        let secret: String = (0..rng.usize(1..8))
            .map(|_| rng.choice(['a', ';', '=', '\'', '"', ' ', 'é']).unwrap())
            .collect();
        let single = parse(&format!("'{}'", secret.replace('\'', "''"))).unwrap();
        assert_eq!(single, parse(&format!("\"{}\"", secret.replace('"', "\"\""))).unwrap());
        if let Ok(bare) = parse(&secret).map_err(drop)
            && secret.chars().all(|c| "a=é".contains(c))
        {
            assert_eq!(bare, single);
        }
    }
}

#[test]
fn variables_give_one_identity_each_and_a_prefix_gives_a_pool() {
    let identity = |id| format!("Url={URL};ClientId={id};ClientSecret=zq");
    let vars = [
        ("DATAVERSE_CONNECTION_STRING", identity(1)),
        ("DATAVERSE_CONNECTION_STRING_IMPORT_2", identity(2)),
        ("DATAVERSE_CONNECTION_STRING_UNUSED", String::new()),
        ("DATAVERSE_CONNECTION_STRINGS", "unrelated".into()),
        ("EU_CONNECTION_STRING_A", identity(3)),
        ("BAD_CONNECTION_STRING_A", "zq".into()),
        ("AZURE_AUTHORITY_HOST", "https://login.test/".into()),
    ];
    let config = Config::from_vars("DATAVERSE", vars.clone()).unwrap();
    assert_eq!(config.identities.keys().collect::<Vec<_>>(), ["default", "import_2"]);
    assert!(!format!("{config:?}").contains("zq"));

    let pool = Dataverse::builder()
        .config(Config::from_vars("EU", vars.clone()).unwrap())
        .build_pool()
        .unwrap();
    assert_eq!((&*pool.snapshot().name, &*pool.snapshot().identities[0].name), ("eu", "a"));
    assert_eq!(pool.environment().unwrap().authority().unwrap().host(), "login.test");

    let error = |prefix| Config::from_vars(prefix, vars.clone()).unwrap_err().to_string();
    assert!(error("BAD").starts_with("BAD_CONNECTION_STRING_A: "));
    assert!(error("US").starts_with("set US_CONNECTION_STRING"));
}

#[test]
fn the_same_settings_deserialize() {
    let parse =
        |json: serde_json::Value| serde_json::from_value::<Config>(json).map_err(|e| e.to_string());
    let config =
        parse(serde_json::json!({"identities": {"a": format!("Url={URL};AppId=1;Secret=zq")}}));
    assert_eq!(config.unwrap().identities["a"].origin().to_string(), URL);
    assert!(
        parse(serde_json::json!({"identities": {}, "identites": 1}))
            .unwrap_err()
            .contains("identites")
    );
    assert!(
        !parse(serde_json::json!({"identities": {"a": "Secret=zq"}})).unwrap_err().contains("zq")
    );
}

#[test]
fn settings_that_cannot_work_are_refused_at_the_start() {
    let first =
        || Dataverse::builder().connection_string("a", &format!("Url={URL};AppId=AB;Secret=s"));
    let missing_file = [
        ("X_CONNECTION_STRING", &*format!("Url={URL};AppId=2;Secret=s")),
        ("SSL_CERT_FILE", "/no/such.pem"),
    ]
    .map(|(name, value)| (name, value.to_owned()));
    for (builder, cause) in [
        (
            first().connection_string("b", &format!("Url={URL};AppId=ab;Secret=t")),
            "`a` and `b` are the same application",
        ),
        (
            first().connection_string("b", "Url=https://other.test;AppId=2;Secret=s"),
            "one environment",
        ),
        (first().connection_string("b", "nonsense"), "identity `b`"),
        (first().authority_host("http://login.test"), "authority host"),
        (first().trust("not a certificate"), "no PEM certificate"),
        (first().config(Config::from_vars("X", missing_file).unwrap()), "/no/such.pem"),
        (Dataverse::builder(), "no environment"),
    ] {
        let message = builder.build().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
