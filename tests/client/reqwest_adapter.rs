use crate::support::*;
use dataverse_emulator::{Emulator, Fault, Limit, Profile, Server};
use dataverse_tower::{balance::LeastLoaded, *};
use futures_util::future::join_all;
use reqwest::{Certificate, cookie::Jar};
use reqwest_middleware::{ClientWithMiddleware, RequestBuilder};
use std::{sync::Arc, time::Duration};

struct Rig {
    emulator: Emulator,
    server: Server,
    pool: Pool,
}

impl Rig {
    async fn new() -> Self {
        let emulator = Emulator::new(Profile { rtt: Duration::ZERO, ..Profile::production() });
        let server = emulator.serve_https().await.unwrap();
        let pool = with_users(over_tls(&server), &emulator, &["a", "b"]).0.build_pool().unwrap();
        Self { emulator, server, pool }
    }

    fn middleware(&self) -> TowerMiddleware {
        TowerMiddleware::new(
            tower::ServiceBuilder::new()
                .layer(ThrottleRetryLayer::new())
                .layer(IdentityBalancerLayer::new(&self.pool, LeastLoaded))
                .layer(ConcurrencyLimitLayer::new(&self.pool, 2))
                .layer(BearerAuthLayer::new(&self.pool))
                .layer(StripAffinityLayer::new()),
        )
    }

    fn client(
        &self,
        reqwest: reqwest::ClientBuilder,
        middleware: TowerMiddleware,
    ) -> ClientWithMiddleware {
        reqwest_middleware::ClientBuilder::new(self.trusting(reqwest)).with(middleware).build()
    }

    fn trusting(&self, reqwest: reqwest::ClientBuilder) -> reqwest::Client {
        let certificate = Certificate::from_pem(self.server.certificate_pem().as_bytes()).unwrap();
        reqwest.no_proxy().tls_certs_only([certificate]).build().unwrap()
    }

    fn plain_client(&self) -> ClientWithMiddleware {
        self.client(reqwest::Client::builder(), self.middleware())
    }

    fn url(&self) -> String {
        format!("{}{ACCOUNTS}", self.server.url())
    }

    fn create(&self, client: &ClientWithMiddleware) -> RequestBuilder {
        client.post(self.url()).header("content-type", "application/json").body("{}")
    }
}

#[tokio::test]
async fn batches_go_through_the_client_that_is_given_for_them() {
    for is_given in [true, false] {
        let rig = Rig::new().await;
        rig.emulator.set_cost(|_| dataverse_emulator::Cost::millis(2));
        let layers = tower::ServiceBuilder::new()
            .layer(BatchLayer::new())
            .layer(IdentityBalancerLayer::new(&rig.pool, LeastLoaded))
            .layer(ConcurrencyLimitLayer::new(&rig.pool, 1))
            .layer(BearerAuthLayer::new(&rig.pool));
        let for_batches = is_given.then(|| rig.trusting(reqwest::Client::builder()));
        let client = rig
            .client(reqwest::Client::builder(), TowerMiddleware::with_batches(layers, for_batches));

        for response in join_all((0..100).map(|_| rig.create(&client).send())).await {
            assert_eq!(response.unwrap().status(), 204);
        }
        assert_eq!(rig.emulator.rows("accounts").len(), 100);
        assert_eq!(rig.emulator.calls().iter().any(|call| call.parts.len() > 1), is_given);
    }
}

fn ours(error: reqwest_middleware::Error) -> Error {
    let reqwest_middleware::Error::Middleware(error) = error else { panic!("{error}") };
    error.downcast().unwrap()
}

#[tokio::test]
async fn throttled_writes_land_once_and_within_the_limit() {
    let rig = Rig::new().await;
    let client = rig.plain_client();
    let throttle = Fault::throttle(Limit::Requests, 0).header("retry-after", "0.05");
    rig.emulator.inject(throttle.when(|call| call.method == "POST").times(3));
    let responses =
        join_all((0..12).map(|_| async { rig.create(&client).send().await.unwrap() })).await;

    assert!(
        responses
            .iter()
            .all(|response| response.status() == 204 && response.url().as_str() == rig.url())
    );
    let attempts: u32 =
        responses.iter().flat_map(|r| r.extensions().get().map(Receipt::attempts)).sum();
    assert_eq!((attempts, rig.emulator.rows("accounts").len()), (15, 12));
    assert!(rig.emulator.usage().peak_in_flight <= 4);
    assert!(
        client.get(rig.url()).send().await.unwrap().text().await.unwrap().contains("accountid")
    );
}

#[tokio::test]
async fn extensions_reach_the_layers_and_our_error_comes_back() {
    let rig = Rig::new().await;
    let client = rig.plain_client();
    rig.create(&client).with_extension(Pinned::to("b")).send().await.unwrap();
    assert!(rig.emulator.calls().pop().unwrap().is_from("b"));
    let error = ours(rig.create(&client).with_extension(Pinned::to("z")).send().await.unwrap_err());
    assert_eq!((error.kind(), error.delivery()), (ErrorKind::NoIdentity, Delivery::NotSent));
}

#[tokio::test]
async fn a_write_that_is_reset_or_times_out_is_not_replayed_and_its_url_is_not_shown() {
    for (fault, kind) in
        [(Fault::reset(), ErrorKind::Transport), (Fault::hang(), ErrorKind::TimedOut)]
    {
        let rig = Rig::new().await;
        let client = rig.plain_client();
        client.get(rig.url()).send().await.unwrap();
        rig.emulator.inject(fault.after_commit().when(|call| call.method == "POST"));
        let error =
            ours(rig.create(&client).timeout(Duration::from_secs(2)).send().await.unwrap_err());
        assert_eq!((error.kind(), error.delivery()), (kind, Delivery::Unknown));
        assert_eq!(rig.emulator.rows("accounts").len(), 1);
        assert!(!format!("{:?}", std::error::Error::source(&error)).contains("accounts"));
    }
}

#[tokio::test]
async fn a_write_whose_redirect_cannot_connect_is_not_replayed() {
    let rig = Rig::new().await;
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let redirect = Fault::status(303)
        .header("location", &format!("https://{}/", closed.local_addr().unwrap()));
    rig.emulator.inject(redirect.after_commit().when(|call| call.method == "POST").always());
    let client = rig.plain_client();
    for write in [rig.create(&client), client.post(rig.url())] {
        let error = ours(write.send().await.unwrap_err());
        assert_eq!((error.delivery(), error.receipt().unwrap().attempts()), (Delivery::Unknown, 1));
    }
    assert_eq!(rig.emulator.rows("accounts").len(), 1);
}

#[tokio::test]
async fn a_write_whose_redirect_is_throttled_is_not_replayed() {
    let rig = Rig::new().await;
    let redirect = Fault::status(303).header("location", &format!("{}?$top=1", rig.url()));
    rig.emulator.inject(redirect.after_commit().when(|call| call.method == "POST"));
    rig.emulator
        .inject(Fault::throttle(Limit::Requests, 1).when(|call| call.uri.path() == ACCOUNTS));
    let error = ours(rig.create(&rig.plain_client()).send().await.unwrap_err());
    assert_eq!((error.delivery(), rig.emulator.rows("accounts").len()), (Delivery::Unknown, 1));
    assert!(error.to_string().contains("redirect(Policy::none())"), "{error}");
}

#[tokio::test]
async fn a_write_that_never_connected_is_not_sent() {
    let rig = Rig::new().await;
    let untrusting = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let client = reqwest_middleware::ClientBuilder::new(untrusting).with(rig.middleware()).build();
    let (create, delete) =
        tokio::join!(rig.create(&client).send(), client.delete(rig.url()).send());
    for error in [create, delete].map(|result| ours(result.unwrap_err())) {
        assert_eq!((error.kind(), error.delivery()), (ErrorKind::Connect, Delivery::NotSent));
    }
}

#[tokio::test]
async fn a_cookie_store_cannot_pin_the_client() {
    let rig = Rig::new().await;
    let jar = Arc::new(Jar::default());
    let hidden = rig.client(reqwest::Client::builder().cookie_store(true), rig.middleware());
    let shared = rig.client(
        reqwest::Client::builder().cookie_provider(jar.clone()),
        rig.middleware().cookie_store(jar),
    );
    for (client, keeps_others) in [(hidden, false), (shared, true)] {
        for _ in 0..2 {
            rig.create(&client).send().await.unwrap();
        }
        let call = rig.emulator.calls().into_iter().rfind(|call| call.method == "POST").unwrap();
        let cookies = call.header("cookie").unwrap_or_default();
        assert_eq!(
            (cookies.contains("ARRAffinity"), cookies.contains("orgId=")),
            (false, keeps_others)
        );
    }
}

#[tokio::test]
async fn middleware_further_down_sees_each_attempts_ticket() {
    struct TagIdentity;

    #[async_trait::async_trait]
    impl reqwest_middleware::Middleware for TagIdentity {
        async fn handle(
            &self,
            mut request: reqwest::Request,
            extensions: &mut http::Extensions,
            next: reqwest_middleware::Next<'_>,
        ) -> reqwest_middleware::Result<reqwest::Response> {
            let identity = extensions.get::<Ticket>().unwrap().identity();
            request.headers_mut().insert("x-identity", identity.parse().unwrap());
            next.run(request, extensions).await
        }
    }
    let rig = Rig::new().await;
    let client = reqwest_middleware::ClientBuilder::from_client(rig.plain_client())
        .with(TagIdentity)
        .build();
    rig.emulator.inject(Fault::throttle(Limit::Requests, 300).when(|call| call.method == "POST"));
    rig.create(&client).send().await.unwrap();
    let posts: Vec<_> =
        rig.emulator.calls().into_iter().filter(|call| call.method == "POST").collect();
    assert_eq!(posts.len(), 2);
    assert!(posts.iter().all(|call| call.header("x-identity") == call.user.as_deref()));
}

#[tokio::test]
async fn a_write_that_reqwest_redirects_is_unknown_and_sent_once() {
    for (status, location) in [(302, "/sign-in"), (301, "/api/data/v9.2/WhoAmI"), (303, ACCOUNTS)] {
        for reply_to_get in
            [Fault::web_page(), Fault::throttle(Limit::Requests, 1), Fault::slow(Duration::ZERO)]
        {
            let rig = Rig::new().await;
            let client = rig.plain_client();
            client.get(rig.url()).send().await.unwrap();
            rig.emulator
                .inject(Fault::redirect(status, location).after_commit().when(is_write).always());
            rig.emulator.inject(reply_to_get.when(|call| call.header("referer").is_some()));
            let error = ours(rig.create(&client).send().await.unwrap_err());
            assert_eq!(
                (error.delivery(), rig.emulator.rows("accounts").len()),
                (Delivery::Unknown, 1)
            );
        }
    }
}

#[tokio::test]
async fn reqwest_does_not_repeat_a_write_that_has_no_body() {
    let rig = Rig::new().await;
    rig.emulator.inject(Fault::redirect(302, ACCOUNTS).when(is_write).always());
    assert_eq!(rig.plain_client().delete(rig.url()).send().await.unwrap().status(), 302);
    assert_eq!(rig.emulator.calls().into_iter().filter(is_write).count(), 1);
}

#[tokio::test]
async fn middleware_that_changes_a_write_or_lingers_is_not_taken_for_a_redirect() {
    struct Meddle(&'static str);

    #[async_trait::async_trait]
    impl reqwest_middleware::Middleware for Meddle {
        async fn handle(
            &self,
            mut request: reqwest::Request,
            extensions: &mut http::Extensions,
            next: reqwest_middleware::Next<'_>,
        ) -> reqwest_middleware::Result<reqwest::Response> {
            request.headers_mut().insert(self.0, 2.into());
            request.url_mut().set_query(Some("tag=1"));
            let response = next.run(request, extensions).await;
            tokio::task::yield_now().await;
            response
        }
    }
    let rig = Rig::new().await;
    for header in ["content-length", "x-tag"] {
        let client =
            reqwest_middleware::ClientBuilder::from_client(rig.plain_client()).with(Meddle(header));
        assert_eq!(rig.create(&client.build()).send().await.unwrap().status(), 204);
        assert_eq!(rig.emulator.calls().pop().unwrap().header("content-length"), Some("2"));
    }
}

#[tokio::test]
async fn a_loop_that_calls_over_buffered_calls_goes_on() {
    use futures_util::{StreamExt, stream};
    let rig = Rig::new().await;
    let client = rig.plain_client();
    let create = || {
        let request = client.post(format!("{}{ACCOUNTS}", rig.server.url()));
        request.header("content-type", "application/json").body("{}").send()
    };
    let mut creates = stream::iter(0..40).map(|_| create()).buffer_unordered(20);
    while let Some(created) = creates.next().await {
        assert_eq!(created.unwrap().status(), 204);
        assert_eq!(create().await.unwrap().status(), 204);
    }
    assert_eq!(rig.emulator.rows("accounts").len(), 80);
}
