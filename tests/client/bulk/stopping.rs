//! Jobs that end before their input does.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_flood_of_rejections_stops_the_job() {
    let emulator = Emulator::default();
    let client = typed_on(&emulator, &["a"], |builder| builder.concurrency(2));
    let rows = (0..200).map(customer).chain((200..20_000).map(invalid));
    let (outcomes, progress) = run(job(&client, Mode::Create), rows).await;

    assert_eq!((progress.written, progress.unknown), (200, 0));
    assert!((501..2000).contains(&progress.rejected), "{progress:?}");
    let Status::NotAttempted(cause) = &outcomes[19_999].status else { panic!() };
    assert!(cause.to_string().contains("0x80044331"), "{cause}");
}

#[tokio::test(start_paused = true)]
async fn an_environment_in_administration_mode_stops_the_job_and_rejects_no_row() {
    let emulator = Emulator::default();
    let client = typed_on(&emulator, &["a"], |builder| builder);
    let closed = Fault::error(403, "0x8004A113", "Only administrators can sign in");
    emulator.inject(closed.when(|call| call.method == "POST").always());
    let (outcomes, _) = run(job(&client, Mode::Create), (0..300).map(customer)).await;
    assert_eq!(outcomes.len(), 300);
    assert!(outcomes.iter().all(|outcome| matches!(outcome.status, Status::NotAttempted(_))));
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_stopped_or_shut_down_accounts_for_every_row() {
    for shuts_down in [false, true] {
        let emulator = Emulator::default();
        let dataverse =
            with_users(in_process(&emulator).concurrency(2), &emulator, &["a"]).0.build().unwrap();
        let rows = stream::iter((0..5000).map(customer));
        let mut job = job(&dataverse.client(), Mode::Create).write(rows).await.unwrap();
        job.next().await;
        if shuts_down {
            drop(dataverse.shutdown())
        } else {
            job.stop()
        }

        assert_eq!(job.by_ref().count().await, 4999);
        let Progress { written, not_attempted, .. } = job.progress();
        assert_eq!(written, emulator.rows("accounts").len() as u64);
        assert!(
            written + not_attempted == 5000 && not_attempted > 4000 && job.stopped_by().is_some()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_that_cannot_start_names_the_cause() {
    let (_emulator, client) = typed(&["a"]);
    for (writer, cause) in [
        (client.bulk("account", Mode::Create), "a plural"),
        (job(&client, Mode::Create).partition(3, 3), "number of workers"),
    ] {
        let error = writer.write(stream::empty()).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(cause), "{error}");
    }
    let (outcomes, _) = run(client.bulk("accounts", Mode::Create), [customer(1)]).await;
    assert!(matches!(&outcomes[0].status, Status::Rejected(e) if e.to_string().contains("job_id")));
}

#[tokio::test(start_paused = true)]
async fn a_stopped_job_ends_though_its_reads_are_throttled_for_ever() {
    let (emulator, client) = typed(&["a"]);
    emulator.inject(Fault::reset().after_commit().when(ends_with("Multiple")));
    emulator.inject(Fault::throttle(Limit::Requests, 1).when(ends_with("/accounts")).always());
    let rows = stream::iter((0..50).map(customer));
    let mut job = job(&client, Mode::Create).write(rows).await.unwrap();
    timeout(secs(600), job.next()).await.unwrap_err();
    job.stop();
    assert_eq!(timeout(secs(600), job.by_ref().count()).await, Ok(50));
    assert_eq!(job.progress().unknown, 50);
}

#[tokio::test(start_paused = true)]
async fn a_secret_that_expires_during_a_job_is_named() {
    for revokes in [true, false] {
        let emulator = Emulator::default();
        emulator.set_token_lifetime(secs(60));
        let (builder, users) = with_users(in_process(&emulator).concurrency(1), &emulator, &["a"]);
        let rows = stream::iter((0..6000).map(customer));
        let mut job =
            job(&builder.build().unwrap().client(), Mode::Create).write(rows).await.unwrap();
        job.next().await;
        users[0].set_standing(dataverse_emulator::Standing::SecretExpired);
        if revokes {
            users[0].revoke_tokens();
        }
        job.by_ref().count().await;
        let cause = job.stopped_by().unwrap().to_string();
        assert!(cause.contains("AADSTS7000222"), "{cause}");
        assert_eq!(job.progress().written, emulator.rows("accounts").len() as u64);
    }
}
