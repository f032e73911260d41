use crate::support::*;
use dataverse_emulator::Profile;
use dataverse_tower_layers::*;
use std::collections::BTreeSet;
use tower::Layer;

#[tokio::test(start_paused = true)]
async fn requests_reach_every_server_and_other_cookies_pass_both_ways() {
    for (strip, servers) in [(true, 4), (false, 1)] {
        let rig = Rig::with_profile(Profile::production(), &["a"]);
        let unstripped =
            Transport::new(BearerAuthLayer::new(&rig.pool).layer(rig.emulator.clone()));
        let client = if strip { rig.stack(8) } else { unstripped };
        let calls = spawn_all(&client, 40, || {
            let mut request = read();
            for cookies in ["orgId=1;ARRAffinity=2; notARRAffinity=a=b", "arraffinitysamesite=2"] {
                request.headers_mut().append("cookie", cookies.parse().unwrap());
            }
            request
        });
        assert_all_succeed(calls).await;
        assert_eq!(
            rig.calls().iter().map(|call| call.server).collect::<BTreeSet<_>>().len(),
            servers
        );

        let response = client.send(read()).await.unwrap();
        let set = response.headers().get_all("set-cookie").iter();
        let names: Vec<_> =
            set.map(|value| value.to_str().unwrap().split('=').next().unwrap()).collect();
        if strip {
            let sent = rig.calls()[0].headers.get_all("cookie").iter().cloned().collect::<Vec<_>>();
            assert_eq!(sent, ["orgId=1; notARRAffinity=a=b"]);
            assert_eq!(names, ["ReqClientId", "orgId"]);
            assert_eq!(rig.calls()[40].header("cookie"), None);
        } else {
            assert_eq!(names, ["ARRAffinity", "ARRAffinity", "ReqClientId", "orgId"]);
        }
    }
}
