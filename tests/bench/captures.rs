//! What is measured of captures after the things that agents do all day, and of turns in very large folders and
//! conversations.

use std::time::{Duration, Instant};

use cairn_tests::files::noise;
use cairn_tests::rig::v1::{Attachment, Phase, Submission};
use cairn_tests::rig::{Rig, submission};
use sha2::{Digest, Sha256};

use crate::cases::USUAL;
use crate::prepared;
use crate::project::{Project, Version, until_quiet};
use crate::samples::{Results, Timed, timed};

const SAMPLES: usize = 9;
const WHEEL: &str = "idna-3.10-py3-none-any.whl";
/// Each case's name, what is done first and not timed, and its turn. `$N` counts the samples.
pub const CASES: [(&str, &str, &str); 6] = [
    ("one line", "true", "echo $N >> django/shortcuts.py"),
    ("git commit", "true", "echo $N >> django/shortcuts.py; git commit -qam Edit"),
    (
        "git checkout of 100 files",
        "git checkout -qb side$N; git ls-files 'django/db/*.py' | head -100 | xargs sed -i \"\\$a# $N\"; git commit -qam Edit",
        "git checkout -q trunk",
    ),
    ("a new folder", "true", "mkdir -p new$N/tests; echo $N > new$N/tests/test.py"),
    ("a renamed folder", "true", "if [ -d sympy ]; then mv sympy algebra; else mv algebra sympy; fi"),
    ("pip install", ".venv/bin/pip uninstall -qy idna", ".venv/bin/pip install -q --no-index /tmp/*.whl"),
];

async fn rested(rig: &Rig, session: &str, script: &str) -> Timed {
    tokio::time::sleep(Duration::from_millis(150)).await;
    let turn = timed(rig, "shell", session, script).await;
    assert!(turn.run.warm);
    turn
}

pub async fn after_work(results: &mut Results) {
    let project = Project::serve(&USUAL).await;
    let rig = project.with_environment(Version::Today.setup().await, "shell", 0).await;
    let wheel = Attachment { filename: WHEEL.into(), content: std::fs::read(prepared("wheel").join(WHEEL)).unwrap() };
    let first = submission("shell", "s", "mv $CAIRN_ATTACHMENTS/* /tmp");
    rig.take(Submission { attachments: vec![wheel], ..first }).await.completed();
    for (case, before, script) in CASES {
        for number in 0..SAMPLES {
            rig.shell("s", &format!("set -e; N={number}; {before}; sleep 0.01; touch /tmp/mark")).await;
            let turn = rested(&rig, "s", &format!("set -e; N={number}; {script}")).await;
            results.add_turn(&format!("turn with {case}"), &turn);
            results.add_time(&format!("capture after {case}"), turn.phase(Phase::Capturing));

            let sizes = rig.shell("s", r"find . -type f -cnewer /tmp/mark -printf '%s\n'").await;
            let new = noise(0, sizes.lines().map(|size| size.parse::<usize>().unwrap()).sum());
            let began = Instant::now();
            std::hint::black_box(Sha256::digest(&new));
            results.add_time(&format!("hashing after {case}"), began.elapsed());
        }
    }
    rig.finish().await;
}

pub async fn in_bulk(results: &mut Results) {
    let project = Project::serve(&USUAL).await;
    let rig = project.with_environment(Version::Today.setup().await, "shell", 0).await;
    let folder =
        |names: usize| (format!("mkdir many; cd many; seq {names} | xargs touch"), "echo $RANDOM > many/12345");
    let transcript = |megabytes: usize| {
        let lines = format!("head -c {} /dev/urandom | base64 -w 1000 | sed 's/.*/\"&\"/'", megabytes * 750_000);
        (format!("{lines} >> $(find /state/shell -name '*.jsonl')"), "echo $RANDOM >> django/shortcuts.py")
    };
    for (session, (case, (fill, edit))) in [
        ("30,000 names", folder(30_000)),
        ("300,000 names", folder(300_000)),
        ("5 MB transcript", transcript(5)),
        ("50 MB transcript", transcript(50)),
    ]
    .into_iter()
    .enumerate()
    {
        let session = format!("s{session}");
        rig.shell(&session, &fill).await;
        until_quiet(&rig, 1).await;
        for _ in 0..30 {
            results.add_turn(&format!("warm, {case}"), &rested(&rig, &session, edit).await);
        }
        rig.stop(&session).await;
    }
    rig.finish().await;
}
