//! Tokens, roles, owners and TLS.

use bytes::Bytes;
use cairn_shared::proto::PUBLIC_DESCRIPTOR;
use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, Rig, Setup, TOKEN, reason, submission};
use http_body_util::{BodyExt, Full};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor, Value};
use tonic::codegen::Service;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};
use tonic::{Code, Status};

async fn token(admin: &Client, owner: &str, role: Role) -> CreateTokenResponse {
    let token = Token { owner: owner.into(), role: role.into(), ..Token::default() };
    admin.tokens().create_token(CreateTokenRequest { token: Some(token) }).await.unwrap().into_inner()
}

fn methods() -> Vec<MethodDescriptor> {
    let pool = DescriptorPool::decode(PUBLIC_DESCRIPTOR).unwrap();
    pool.services().flat_map(|service| service.methods().collect::<Vec<_>>()).collect()
}

/// Calls any method, with `name` wherever its request names a resource. Returns the status and the replies' bytes.
async fn call(client: &Client, method: &MethodDescriptor, name: &str, headers: &[(&str, &str)]) -> (Status, Bytes) {
    let mut message = DynamicMessage::new(method.input());
    for field in ["name", "parent", "checkpoint"] {
        let _ = message.try_set_field_by_name(field, Value::String(name.to_owned()));
    }
    if let Some(Value::Message(schedule)) = message.get_field_by_name_mut("schedule") {
        schedule.set_field_by_name("name", Value::String(name.to_owned()));
    }
    let body =
        [&[0], &u32::try_from(message.encoded_len()).unwrap().to_be_bytes()[..], &message.encode_to_vec()].concat();
    let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
    let request =
        headers.iter().fold(http::Request::post(path), |request, (name, value)| request.header(*name, *value));
    let request =
        request.header("content-type", "application/grpc").body(tonic::body::Body::new(Full::new(Bytes::from(body))));
    let mut channel = client.channel.clone();
    std::future::poll_fn(|context| channel.poll_ready(context)).await.unwrap();
    let (head, body) = channel.call(request.unwrap()).await.unwrap().into_parts();
    if let Some(status) = Status::from_header_map(&head.headers) {
        return (status, Bytes::new());
    }
    let body = body.collect().await.unwrap();
    (Status::from_header_map(body.trailers().unwrap()).unwrap(), body.to_bytes())
}

#[tokio::test]
async fn every_rpc_is_guarded() {
    let rig = Rig::start().await;
    let mut bearers = Vec::new();
    for (owner, role) in [("ann", Role::ReadOnly), ("ann", Role::User), ("bob", Role::User)] {
        bearers.push(format!("Bearer {}", token(&rig, owner, role).await.secret));
    }
    let [reader, user, stranger] = [0, 1, 2].map(|index| [("authorization", bearers[index].as_str())]);
    let ann = rig.with_token(&bearers[1][7..]);
    ann.take(Submission { run_id: "private".into(), ..submission("shell", "private", "touch file") }).await.completed();
    let schedule =
        Schedule { name: "private".into(), agent: "shell".into(), prompt: "true".into(), ..Schedule::default() };
    ann.schedules().create_schedule(CreateScheduleRequest { schedule: Some(schedule) }).await.unwrap();

    // A method that is not listed here must be refused to a read-only token.
    let reads = "GetAgent ListAgents GetSession ListSessions GetRun ListRuns WatchRun GetCheckpoint ListCheckpoints ListFiles \
                 ReadFile DiffCheckpoints DiffSession ExportCheckpoint GetSchedule ListSchedules ListFirings \
                 GetRequest ListRequests GetEnvironment ListEnvironments ReadBuildLog";
    assert!(methods().len() >= 30);
    for method in methods() {
        let (name, code) =
            (method.name(), async |headers: &[(&str, &str)]| call(&rig, &method, "private", headers).await.0.code());
        for headers in [
            &[][..],
            &[("authorization", "Bearer wrong")],
            &[("authorization", "Bearer ")],
            &[("authorization", TOKEN)],
        ] {
            assert_eq!(code(headers).await, Code::Unauthenticated, "{name}");
        }
        assert_eq!(
            code(&reader).await != Code::PermissionDenied,
            reads.split_whitespace().any(|read| read == name),
            "{name}"
        );
        assert_eq!(code(&[stranger[0], ("cairn-owner", "ann")]).await, Code::PermissionDenied, "{name}");
        let is_for_admins = ["TokenService", "StoreService"].contains(&method.parent_service().name());
        assert_eq!(
            call(&rig, &method, "absent", &user).await.0.code() == Code::PermissionDenied,
            is_for_admins,
            "{name}"
        );

        // To a stranger, what is somebody else's looks exactly like what does not exist.
        let (theirs, absent) =
            (call(&rig, &method, "private", &stranger).await, call(&rig, &method, "missing", &stranger).await);
        assert_eq!(
            (theirs.0.code(), theirs.0.message().replace("private", "missing")),
            (absent.0.code(), absent.0.message().to_owned()),
            "{name}"
        );
        assert!(!theirs.1.windows(7).any(|window| window == b"private"), "{name}");
    }

    // Names are per owner, and an administrator can act for any.
    let bob = rig.with_token(&bearers[2][7..]);
    bob.take(Submission { run_id: "private".into(), ..submission("shell", "private", "test ! -e file") })
        .await
        .completed();
    assert_eq!(ann.session("private").await.head, "sessions/private/checkpoints/1");
    assert!(rig.cli_ok(&["sessions", "--owner", "ann"]).await.contains("private"));
    assert!(!rig.cli_ok(&["sessions"]).await.contains("private"));
    rig.finish().await;
}

#[tokio::test]
async fn a_token_is_stored_hashed_and_works_everywhere_until_revoked() {
    let rig = Setup::postgres().start().await;
    let made = token(&rig, "ann", Role::Unspecified).await;
    let other = rig.add_replica().await;
    let list = async || other.with_token(&made.secret).sessions().list_sessions(ListSessionsRequest::default()).await;
    list().await.unwrap();
    let dump = rig.postgres.as_ref().unwrap().dump().await;
    assert!(
        dump.contains("ROLE_USER") && !dump.contains(&made.secret[6..]) && !dump.contains(&hex::encode(&made.secret))
    );

    rig.tokens().revoke_token(RevokeTokenRequest { name: made.token.clone().unwrap().name }).await.unwrap();
    assert_eq!(reason(list().await), "unauthenticated");
    let listed = other.tokens().list_tokens(ListTokensRequest::default()).await.unwrap().into_inner().tokens;
    assert!(listed.len() == 1 && listed[0].revoke_time.is_some());
    assert_eq!(reason(rig.tokens().revoke_token(RevokeTokenRequest { name: "none".into() }).await), "token_not_found");
    rig.finish().await;
}

#[tokio::test]
async fn tls_can_demand_a_client_certificate_and_plaintext_stays_on_loopback() {
    let _ = cairn_shared::identity::crypto().install_default();
    let rig = Setup::postgres().start().await;
    let refusal = rig.try_replica(&rig.setup.clone().config("listen = '0.0.0.0:0'")).await.err().unwrap();
    assert!(refusal.contains("allow_plaintext"), "{refusal}");

    let [server, client, stranger] = [(); 3].map(|()| {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        (made.cert.pem(), made.signing_key.serialize_pem())
    });
    for (name, pem) in [("server.pem", &server.0), ("server.key", &server.1), ("clients.pem", &client.0)] {
        std::fs::write(rig.folder().join(name), pem).unwrap();
    }
    let tls = rig.setup.clone().config("[tls]\ncertificate = '../server.pem'\nkey = '../server.key'");
    for (setup, identity, is_admitted) in [
        (tls.clone(), None, true),
        (tls.clone().config("tls.client_ca = '../clients.pem'"), None, false),
        (tls.clone().config("tls.client_ca = '../clients.pem'"), Some(&stranger), false),
        (tls.clone().config("tls.client_ca = '../clients.pem'"), Some(&client), true),
    ] {
        let replica = rig.try_replica(&setup).await.unwrap();
        assert!(replica.agents().list_agents(ListAgentsRequest::default()).await.is_err(), "it spoke plaintext");
        let trust = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&server.0));
        let trust = identity.iter().fold(trust, |trust, (pem, key)| trust.identity(Identity::from_pem(pem, key)));
        let mut secure = Client::clone(&replica);
        secure.channel = Channel::from_shared(format!("https://{}", replica.address))
            .unwrap()
            .tls_config(trust)
            .unwrap()
            .connect_lazy();
        assert_eq!(secure.agents().list_agents(ListAgentsRequest::default()).await.is_ok(), is_admitted);
    }
    let refusal = rig.try_replica(&tls.config("tls.key = '../clients.pem'")).await.err().unwrap();
    assert!(refusal.contains("config_invalid"), "{refusal}");
    rig.finish().await;
}
