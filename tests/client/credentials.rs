//! azure_identity's real flows, with the emulator as their only transport.

use crate::support::*;
use azure_core::credentials::{AccessToken, TokenCredential, TokenRequestOptions};
use dataverse_emulator::{AppUser, Emulator, Fault, Standing};
use dataverse_tower::{Credential, Dataverse, Delivery, ErrorKind, Transport};
use futures_util::future::join_all;
use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::time::{Instant, sleep};

fn with_one(emulator: &Emulator, credential: Credential) -> Dataverse {
    in_process(emulator).identity("a", credential).build().unwrap()
}

async fn refusal(dataverse: &Dataverse) -> String {
    let error = dataverse.send(create()).await.unwrap_err();
    assert_eq!((error.kind(), error.delivery()), (ErrorKind::Broken, Delivery::NotSent));
    format!("{error} {error:?} {dataverse:?}")
}

#[tokio::test(start_paused = true)]
async fn two_hundred_cold_calls_fetch_one_token_per_identity() {
    let emulator = Emulator::default();
    let dataverse = with_users(in_process(&emulator), &emulator, &["a", "b"]).0.build().unwrap();
    let mut calls: Vec<_> = (0..200).map(|_| tokio::spawn(dataverse.send(read()))).collect();
    sleep(Duration::from_millis(10)).await;
    calls.remove(0).abort();
    assert!(join_all(calls).await.into_iter().all(|call| call.unwrap().unwrap().status() == 200));

    let mut applicants: Vec<_> =
        emulator.token_requests().into_iter().flat_map(|call| call.user).collect();
    applicants.sort();
    assert_eq!(applicants, ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_refused_token_is_replaced_despite_azures_cache() {
    let emulator = Emulator::default();
    let (builder, users) = with_users(in_process(&emulator), &emulator, &["a"]);
    let dataverse = builder.build().unwrap();
    status(&dataverse, read()).await;
    users[0].revoke_tokens();
    assert_eq!(status(&dataverse, create()).await, 204);
    let discoveries =
        emulator.calls().iter().filter(|call| call.header("authorization").is_none()).count();
    assert_eq!((emulator.token_requests().len(), discoveries), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn b_carries_on_while_the_token_endpoint_hangs_for_a() {
    let emulator = Emulator::default();
    let dataverse = with_users(in_process(&emulator), &emulator, &["a", "b"]).0.build().unwrap();
    emulator.inject(Fault::hang().at_token_endpoint().for_user("a").always());
    let started = Instant::now();
    assert_eq!(join_all((0..50).map(|_| status(&dataverse, create()))).await, [204; 50]);
    assert!(started.elapsed() < Duration::from_secs(2));
}

#[tokio::test(start_paused = true)]
async fn a_503_during_an_early_refresh_leaves_the_token_in_use() {
    let emulator = Emulator::default();
    let dataverse = with_users(in_process(&emulator), &emulator, &["a"]).0.build().unwrap();
    status(&dataverse, read()).await;
    emulator.inject(Fault::status(503).at_token_endpoint().lasting(Duration::from_secs(3500)));
    sleep(Duration::from_secs(3400)).await;
    assert_eq!(status(&dataverse, read()).await, 200);
    let trouble = dataverse.pool().snapshot().identities[0].trouble.clone();
    assert!(trouble.as_ref().is_some_and(|trouble| trouble.contains("503")), "{trouble:?}");

    sleep(Duration::from_secs(300)).await;
    assert_eq!(status(&dataverse, read()).await, 200);
    assert!(emulator.calls()[1..].iter().all(|call| call.status.unwrap() == 200));
}

#[tokio::test(start_paused = true)]
async fn an_entra_error_that_needs_a_person_fails_at_once_with_the_cure() {
    let emulator = Emulator::default();
    let [wrong, expired, disabled] = ["1", "2", "3"].map(|name| emulator.add_user(name));
    expired.set_standing(Standing::SecretExpired);
    disabled.set_standing(Standing::AppDisabled);
    for (credential, cure) in [
        (
            Credential::client_secret(&wrong.client_id(), "Emu8Q~wrong"),
            "AADSTS7000215: the client secret is wrong",
        ),
        (secret_of(&expired), "AADSTS7000222: the client secret has expired"),
        (secret_of(&disabled), "AADSTS7000112"),
        (Credential::client_secret("unknown", "Emu8Q~"), "check the client id"),
        (secret_of(&wrong).tenant("another"), "AADSTS90002"),
        (Credential::client_secret("id", ""), "no secret specified"),
    ] {
        let started = Instant::now();
        let message = refusal(&with_one(&emulator, credential)).await;
        assert!(message.contains(cure) && !message.contains("Emu8Q~"), "{message}");
        assert!(started.elapsed() < Duration::from_secs(1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_passing_entra_error_is_waited_out_and_an_odd_answer_is_not_echoed() {
    let emulator = Emulator::default();
    let dataverse = with_one(&emulator, secret_of(&emulator.add_user("a")));
    let busy = r#"{"error":"temporarily_unavailable","error_description":"AADSTS90033: A transient error","error_codes":[90033]}"#;
    emulator.inject(Fault::status(400).body("application/json", busy).at_token_endpoint());
    assert_eq!(status(&dataverse, create()).await, 204);

    let dataverse = with_one(&emulator, secret_of(&emulator.add_user("b")));
    emulator.inject(
        Fault::status(200)
            .body("application/json", r#"{"expires_in":"zq"}"#)
            .at_token_endpoint()
            .always(),
    );
    let message = refusal(&dataverse).await;
    assert!(message.contains("is not a token") && !message.contains("zq"), "{message}");
}

#[tokio::test(start_paused = true)]
async fn a_wrong_url_is_named_within_30_seconds() {
    for (fault, cause, seconds) in [
        (Fault::status(200).body("text/html", "<html>"), "check the URL", 1),
        (Fault::refuse_connection(), "cannot be reached: could not connect", 30),
        (Fault::reset(), "cannot be reached: the transport failed: ", 30),
        (Fault::hang().at_token_endpoint(), "no token came", 31),
        (Fault::hang(), "dataverse.test cannot be reached: it gave no answer", 31),
    ] {
        let emulator = Emulator::default();
        emulator.inject(fault.always());
        let started = Instant::now();
        let message = refusal(&with_one(&emulator, secret_of(&emulator.add_user("a")))).await;
        assert!(message.contains(cause), "{message}");
        assert!(started.elapsed() <= Duration::from_secs(seconds), "{:?}", started.elapsed());
    }
}

/// The emulator is the transport, so these host names are never looked up.
#[tokio::test(start_paused = true)]
async fn a_secret_goes_to_a_known_or_configured_authority_whatever_the_challenge_says() {
    const CONFIGURED: Option<&str> = Some("https://mine.test");
    for (url, challenge, configured, expected) in [
        (
            "https://o.crm4.dynamics.com",
            "https://login.microsoftonline.com",
            None,
            Some("login.microsoftonline.com"),
        ),
        (
            "https://o.crm.microsoftdynamics.us",
            "https://login.microsoftonline.us",
            None,
            Some("login.microsoftonline.us"),
        ),
        (
            "https://o.crm.dynamics.cn",
            "https://login.partner.microsoftonline.cn",
            None,
            Some("login.partner.microsoftonline.cn"),
        ),
        ("https://dataverse.test", "https://elsewhere.test", CONFIGURED, Some("mine.test")),
        ("https://dataverse.test", "https://elsewhere.test", None, None),
        ("https://dataverse.test", "https://login.microsoftonline.com.elsewhere.test", None, None),
        ("https://dataverse.test", "https://login.microsoftonline.com@elsewhere.test", None, None),
    ] {
        let emulator = Emulator::default();
        emulator.set_url(url);
        emulator.set_authority(challenge);
        let builder = Dataverse::builder().transport(Transport::new(emulator.clone()));
        let builder =
            configured.into_iter().fold(builder, |builder, url| builder.authority_host(url));
        let identity = emulator.add_user("a").connection_string(url);
        let result = builder.connection_string("a", &identity).build().unwrap().send(read()).await;

        let requests = emulator.token_requests();
        assert_eq!(requests.first().and_then(|call| call.uri.host()), expected, "{challenge}");
        assert_eq!(result.is_ok(), expected.is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_workload_identity_presents_its_federated_token() {
    let emulator = Emulator::default();
    let user = emulator.add_user("a");
    let file = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("federated-token");
    std::fs::write(&file, "header.claims.signature").unwrap();
    let credential = || Credential::workload_identity(&user.client_id(), Some(file.clone()));
    assert!(refusal(&with_one(&emulator, credential())).await.contains("AADSTS700027"));

    user.trust_assertion("header.claims.signature");
    assert_eq!(status(&with_one(&emulator, credential()), read()).await, 200);
}

#[cfg(feature = "certificate")]
#[tokio::test(start_paused = true)]
async fn a_certificate_signs_its_assertion() {
    let directory = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"));
    for arguments in [
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem",
        "x509 -in cert.pem -outform der -out cert.der",
        "pkcs12 -export -inkey key.pem -in cert.pem -passout pass:word -out cert.pfx",
    ] {
        let mut openssl = std::process::Command::new("openssl");
        assert!(
            openssl
                .args(arguments.split(' '))
                .current_dir(directory)
                .output()
                .unwrap()
                .status
                .success()
        );
    }
    let file = |name| std::fs::read(directory.join(name)).unwrap();
    let emulator = Emulator::default();
    let user = emulator.add_user("a");
    let with_password = |password| {
        with_one(&emulator, Credential::certificate(&user.client_id(), file("cert.pfx"), password))
    };
    assert!(refusal(&with_password(Some("word"))).await.contains("AADSTS700027"));

    user.trust_certificate(&file("cert.der"));
    assert_eq!(status(&with_password(Some("word")), read()).await, 200);
    assert!(refusal(&with_password(None)).await.contains("PKCS12"));
}

#[tokio::test(start_paused = true)]
async fn any_token_credential_works() {
    #[derive(Debug)]
    struct Mine(AppUser);

    #[async_trait::async_trait]
    impl TokenCredential for Mine {
        async fn get_token(
            &self,
            scopes: &[&str],
            _: Option<TokenRequestOptions<'_>>,
        ) -> azure_core::Result<AccessToken> {
            assert_eq!(scopes, ["https://dataverse.test/.default"]);
            let expiry = azure_core::time::OffsetDateTime::now_utc() + Duration::from_secs(600);
            Ok(AccessToken::new(self.0.token(), expiry))
        }
    }
    let emulator = Emulator::default();
    let credential = Credential::from_token_credential(Arc::new(Mine(emulator.add_user("a"))));
    assert_eq!(status(&with_one(&emulator, credential), read()).await, 200);

    let (user, made) = (emulator.add_user("b"), Arc::new(AtomicUsize::new(0)));
    let count = made.clone();
    let credential = Credential::from_factory(move || {
        count.fetch_add(1, Relaxed);
        Ok(Arc::new(Mine(user.clone())))
    });
    emulator.inject(Fault::status(401));
    assert_eq!(
        (status(&with_one(&emulator, credential), read()).await, made.load(Relaxed)),
        (200, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_new_secret_takes_effect_at_run_time() {
    let emulator = Emulator::default();
    let user = emulator.add_user("a");
    let dataverse = with_one(&emulator, Credential::client_secret(&user.client_id(), "old"));
    refusal(&dataverse).await;
    dataverse.pool().set_credential("a", secret_of(&user)).unwrap();
    assert_eq!(status(&dataverse, read()).await, 200);
    assert!(dataverse.pool().add_with_credential("twin", secret_of(&user)).is_err());
}
