//! Tokens and TLS.

use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, Setup, reason};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};

async fn token(admin: &Client, owner: &str, role: Role) -> CreateTokenResponse {
    let token = Token { owner: owner.into(), role: role.into(), ..Token::default() };
    admin.tokens().create_token(CreateTokenRequest { token: Some(token) }).await.unwrap().into_inner()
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
