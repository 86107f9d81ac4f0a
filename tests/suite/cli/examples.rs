//! The example clients against a live coordinator, and the demo.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use cairn_tests::rig::{Rig, TOKEN, binary, docker, image, tool};
use tempfile::TempDir;

use super::{Launch, checkout, isolated};

#[tokio::test]
async fn each_example_takes_the_whole_tour() {
    let rig = Rig::start().await;
    let examples = checkout().join("examples");
    let folders = ["grpcurl", "protoc-gen-mypy"].map(|name| tool(name).parent().unwrap().to_owned());
    let inherited = std::env::var_os("PATH").unwrap();
    let path = std::env::join_paths(std::env::split_paths(&inherited).chain(folders)).unwrap();
    let command = |program| {
        let mut command = isolated(program, rig.folder());
        command.env("PATH", &path).env("PYTHON", tool("cairn-python"));
        command.envs([
            ("PYTHONPATH", "stubs"),
            ("RUBYLIB", "stubs"),
            ("CAIRN_SERVER", &rig.url()),
            ("CAIRN_TOKEN", TOKEN),
        ]);
        command
    };
    for language in ["python", "ruby"] {
        command(examples.join(language).join("generate.sh")).arg("stubs").finish().await.ok();
    }
    for (interpreter, tour) in
        [("cairn-python", "python/tour.py"), ("ruby", "ruby/tour.rb"), ("bash", "grpcurl/tour.sh")]
    {
        let printed = command(tool(interpreter)).arg(examples.join(tour)).finish().await.ok();
        let expected = "reconnecting after event 1\nreading\nwritten\nloud.txt in turn 1: HELLO FROM A CLIENT\n\
                        second run: RUN_STATE_CANCELLED\na run that does not exist: run_not_found\n";
        assert_eq!(printed.stdout, expected, "{tour}: {}", printed.stderr);
    }
    rig.finish().await;
}

#[tokio::test]
async fn the_demo_checks_its_claims_and_cleans_up() {
    let home = TempDir::new().unwrap();
    let (pictures, script) = (TempDir::new().unwrap(), checkout().join("scripts/pictures.py"));
    let demo = async |image: &str| {
        let mut command = isolated(checkout().join("scripts/demo.sh"), home.path());
        command.arg(binary("cairn-scripted-model").parent().unwrap()).arg(image).env("TMPDIR", home.path());
        command.args(["sh", "-c", r#"echo "cairn.deployment=$(cat ~/data/store/cairn-deployment)" && exec "$@""#, "-"]);
        command.args([&tool("cairn-python"), &script, pictures.path()]).finish().await
    };
    let shown = demo(image().await).await.ok().printed("scripted").printed("6 of 6").printed("/#code=");
    assert_eq!(shown.stdout.matches("\nchecked: ").count(), 11, "{shown:#?}");
    let names = |folder: &Path| BTreeSet::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name()));
    assert_eq!(names(pictures.path()), names(&checkout().join("docs/pictures")));
    let label = shown.stdout.lines().find(|line| line.starts_with("cairn.deployment=")).unwrap();
    let its_own = format!("--filter=label={label}");
    assert_eq!(docker::run(&["ps", "--all", "--quiet", &its_own]).await, "");
    assert_eq!(docker::run(&["volume", "ls", "--quiet", &its_own]).await, "");
    assert!(!demo("cairn-test:absent").await.failed("image_missing").stdout.contains("checked:"));
    assert_eq!(names(home.path()), BTreeSet::new());
}
