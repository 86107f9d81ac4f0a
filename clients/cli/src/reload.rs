//! `cairn reload`.

use cairn_client::Client;
use cairn_client::v1::{ReloadConfigurationRequest, RunError};

use crate::error::{Error, Result};
use crate::output::Output;
use crate::text;

pub async fn run(client: &Client, output: Output) -> Result {
    let reloads =
        client.configuration().reload_configuration(ReloadConfigurationRequest {}).await?.into_inner().reloads;
    for reload in &reloads {
        let (replica, changed) = (text::one_line(&reload.replica), text::one_line(&reload.changed.join(", ")));
        match &reload.error {
            _ if output.json => output.message(reload)?,
            Some(error) => {
                output.error(&RunError { message: format!("{replica}: {}", error.message), ..error.clone() })
            }
            None if changed.is_empty() => output.line(format_args!("{replica}: reloaded; no setting has changed"))?,
            None => output.line(format_args!("{replica}: reloaded {changed}"))?,
        }
        if !reload.needs_restart.is_empty() {
            output.warn(&format!(
                "{replica}: only a restart changes {}",
                text::one_line(&reload.needs_restart.join(", "))
            ));
        }
    }
    if reloads.iter().any(|reload| reload.error.is_some()) { Err(Error::Reported) } else { Ok(()) }
}
