//! Both CLIs through other model servers than their makers': LiteLLM, Bedrock, and a subscription.

use cairn_tests::bedrock;
use cairn_tests::litellm::{self, LiteLlm};
use cairn_tests::model::{INPUT_TOKENS, OUTPUT_TOKENS, ScriptedModel};
use cairn_tests::rig::v1::event::Kind;
use cairn_tests::rig::{Rig, Setup};

use super::{CLIS, assert_has, assert_lacks, recall};

/// What `cairn doctor --models` says of the models, in the environment of the rig's replicas.
async fn tried_models(rig: &Rig, variables: &[(&str, &str)]) -> String {
    let mut doctor = rig.command(&["doctor", "--models", "--config", rig.config_file.to_str().unwrap()]);
    let docker_host = std::env::var_os("DOCKER_HOST").map(|host| ("DOCKER_HOST", host));
    let printed = doctor.envs(variables.iter().copied()).envs(docker_host).output().await.unwrap().stdout;
    String::from_utf8(printed).unwrap().lines().filter(|line| line.contains(" models  ")).collect::<Vec<_>>().join("\n")
}

#[tokio::test]
async fn both_clis_work_through_litellm_beside_an_agent_that_goes_straight_to_the_maker() {
    let model = ScriptedModel::start().await;
    model.require_key(litellm::MODEL_KEY);
    let proxy = LiteLlm::start(&model.url()).await;
    let config = format!(
        "models.team-a = {{ api = 'anthropic', base_url = '{0}', api_key_env = 'TEAM_KEY', auth = 'bearer' }}
         models.team-o = {{ api = 'openai', base_url = '{0}/v1', api_key_env = 'TEAM_KEY' }}
         prices.team-claude = {{ input = 1000, output = 0 }}
         prices.team-gpt = {{ input = 1000, output = 0 }}
         agents.claude = {{ model_server = 'team-a', model = 'team-claude' }}
         agents.codex = {{ model_server = 'team-o', model = 'team-gpt' }}
         agents.direct = {{ harness = 'claude' }}",
        proxy.url
    );
    let rig = Setup::default().config(&config).env("TEAM_KEY", litellm::KEY).start().await;
    for harness in CLIS {
        let turn = rig.turn(harness, harness, "THINK: hmm\nRUN: echo through > file; cat file").await.completed();
        assert_has(&turn.run.answer, "through");
        assert!(turn.kinds().any(|kind| matches!(kind, Kind::Reasoning(_))) || harness == "codex");
        let usage = turn.run.usage.unwrap();
        assert_eq!((usage.input_tokens, usage.output_tokens), (2 * INPUT_TOKENS, 2 * OUTPUT_TOKENS), "{harness}");
        assert_eq!((usage.cost_usd, usage.estimated_requests), (Some(0.2), 0), "{harness}");
        rig.stop(harness).await;
        assert_eq!(recall(&rig, harness, harness).await.len(), 1);
    }
    assert!(rig.model.requests().is_empty());
    rig.turn("direct", "direct", "hello").await.completed();
    assert_eq!(rig.model.requests().pop().unwrap().headers["x-api-key"], cairn_tests::rig::ANTHROPIC_KEY);

    let tried = tried_models(&rig, &[("TEAM_KEY", litellm::KEY)]).await;
    assert_eq!(tried.lines().filter(|line| line.starts_with("ok") && line.contains("team-")).count(), 2, "{tried}");
    let refused = tried_models(&rig, &[("TEAM_KEY", "sk-wrong")]).await;
    assert_eq!(refused.lines().filter(|line| line.starts_with("failed")).count(), 2, "{refused}");
    rig.finish().await;
}

#[tokio::test]
async fn claude_code_works_through_bedrock_with_no_aws_credential_in_its_sandbox() {
    let model = ScriptedModel::start().await;
    let server = bedrock::start(model.url()).await;
    let keys = [
        ("AWS_ACCESS_KEY_ID", bedrock::KEYS.key_id),
        ("AWS_SECRET_ACCESS_KEY", bedrock::KEYS.secret),
        ("AWS_SESSION_TOKEN", "dummy-session"),
    ];
    let config = format!(
        "models.bedrock = {{ region = 'eu-west-1', base_url = '{0}', headers.x-amzn-bedrock-guardrailidentifier = 'ours' }}
         models.elsewhere = {{ api = 'bedrock', region = 'us-east-1', base_url = '{0}' }}
         agents.claude = {{ model_server = 'bedrock', project_settings = true }}
         agents.haiku = {{ harness = 'claude', model_server = 'bedrock', model = 'haiku' }}
         agents.misplaced = {{ harness = 'claude', model_server = 'elsewhere' }}",
        server.url()
    );
    let rig = Setup::default().config(&config).envs(keys).start().await;
    let turn = rig
        .turn("claude", "s", "FLAKY: 429 1\nRUN: env; cat /proc/[0-9]*/environ 2>/dev/null | tr -d '\\0'")
        .await
        .completed();
    assert_has(&turn.run.answer, "CLAUDE_CODE_USE_BEDROCK=1");
    keys.iter().for_each(|(_, value)| assert_lacks(&turn.run.answer, value));
    assert_has(&turn.statuses().join("\n"), "Too many requests");
    let usage = turn.run.usage.unwrap();
    assert_eq!((usage.requests, usage.estimated_requests, usage.cost_usd), (2, 0, Some(0.0012)));
    let visit = server.visits().pop().unwrap();
    assert_eq!(visit.target, "/model/eu.anthropic.claude-opus-5-5/invoke-with-response-stream");
    assert_eq!(visit.header("x-amzn-bedrock-guardrailidentifier"), Some("ours"));
    rig.stop("s").await;
    assert_eq!(recall(&rig, "claude", "s").await.len(), 1);
    // This model's id has a colon, which is encoded once in the path and twice in the signature.
    assert_eq!(rig.turn("haiku", "h", "hello").await.completed().run.usage.unwrap().unpriced_requests, 0);

    assert_has(
        rig.turn("claude", "s", "FAIL: 403").await.failed("model_key_rejected"),
        "may not use the model eu.anthropic",
    );
    let misplaced = rig.turn("misplaced", "m", "hello").await;
    assert_has(misplaced.failed("model_key_rejected"), "models.elsewhere.region");
    keys.iter().for_each(|(_, value)| assert_lacks(misplaced.failed("model_key_rejected"), value));
    let tried = tried_models(&rig, &keys).await;
    assert_eq!(tried.lines().map(|line| line.starts_with("ok")).collect::<Vec<_>>(), [true, true, false], "{tried}");
    rig.finish().await;
}

#[tokio::test]
async fn with_a_subscription_claude_code_chooses_as_it_does_on_a_laptop() {
    let rig = Setup::default()
        .without_env("ANTHROPIC_API_KEY")
        .env("CLAUDE_CODE_OAUTH_TOKEN", "dummy-subscription")
        .start()
        .await;
    let turn = rig.turn("claude", "s", "RUN: env").await.completed();
    assert_lacks(&turn.run.answer, "dummy-subscription");
    // It would otherwise hang up on a request that the gateway is still retrying, after five minutes.
    assert_has(&turn.run.answer, "API_FORCE_IDLE_TIMEOUT=0");
    let request = rig.model.requests().pop().unwrap();
    assert_eq!(
        (&request.body["model"], &request.headers["authorization"]),
        (&"claude-sonnet-5-6".into(), &"Bearer dummy-subscription".parse().unwrap())
    );
    assert_has(request.headers["anthropic-beta"].to_str().unwrap(), "extended-cache-ttl");
    rig.finish().await;
}
