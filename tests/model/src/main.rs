//! Prints the scripted model's URL, and serves until it is signalled.

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let model = cairn_scripted_model::ScriptedModel::start().await;
    println!("{}", model.url());
    std::future::pending::<()>().await;
}
