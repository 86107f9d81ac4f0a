//! The calls that act on a run. Each is safe to repeat, and is repeated while the server is out of reach.

use cairn_client::v1::{
    CancelRunRequest, Checkpoint, InterruptRunRequest, RecoverRunRequest, Run, SteerRunRequest, SteerRunResponse,
};
use cairn_client::{Client, Retry, required};

use crate::error::Result;
use crate::text;

pub async fn cancel(client: &Client, run: &str, retry: Retry) -> Result<Run> {
    let request = CancelRunRequest { name: run.to_owned() };
    Ok(required(retry.call(async || client.runs().cancel_run(request.clone()).await).await?.run)?)
}

pub async fn interrupt(client: &Client, run: &str, retry: Retry) -> Result<Run> {
    let request = InterruptRunRequest { name: run.to_owned() };
    Ok(required(retry.call(async || client.runs().interrupt_run(request.clone()).await).await?.run)?)
}

pub async fn steer(client: &Client, request: &SteerRunRequest, retry: Retry) -> Result<SteerRunResponse> {
    Ok(retry.call(async || client.runs().steer_run(request.clone()).await).await?)
}

/// Returns the new turn, and a sentence that says so.
pub async fn recover(client: &Client, run: &str) -> Result<(Checkpoint, String)> {
    let request = RecoverRunRequest { name: run.to_owned() };
    let turn =
        required(Retry::briefly().call(async || client.runs().recover_run(request.clone()).await).await?.checkpoint)?;
    let (reference, files) = (text::reference(&turn.name), text::count(turn.changed_files, "file"));
    Ok((
        turn,
        format!("the work of run {run} is now {reference}, with {files} changed; the next prompt continues from it"),
    ))
}
