use cairn_tests::rig::*;
#[tokio::test]
async fn smoke() {
    for setup in Setup::each_database() {
        let rig = setup.start().await;
        rig.shell("s", "echo hi > a").await;
        assert_eq!(rig.shell("s", "cat a").await, "hi");
        rig.remove_containers().await;
        assert_eq!(rig.shell("s", "cat a").await, "hi");
        for a in ["claude", "codex"] {
            let t = rig.turn(a, a, "RUN: echo hello").await.completed();
            println!("{:?}", t.run);
        }
        rig.finish().await;
    }
}
