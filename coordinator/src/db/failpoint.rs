//! Points at which a test can crash or pause the coordinator. Release builds have none.
//!
//! With `CAIRN_FAILPOINTS` naming a folder, a file there with a failpoint's name arms it for one hit. The hit renames
//! the file to `NAME.hit`, and then does what the file says: `crash`, `error`, or `hold` until that file is removed.

use crate::db::DbError;

#[cfg(not(debug_assertions))]
pub async fn hit(_name: &str) -> Result<(), DbError> {
    Ok(())
}

#[cfg(debug_assertions)]
pub async fn hit(name: &str) -> Result<(), DbError> {
    use std::path::Path;
    use std::time::Duration;

    use tokio::fs;

    use crate::db::DbErrorKind;
    use crate::support::error::ErrorKind;

    let Some(folder) = std::env::var_os("CAIRN_FAILPOINTS") else { return Ok(()) };
    let (armed, taken) = (Path::new(&folder).join(name), Path::new(&folder).join(format!("{name}.hit")));
    let Ok(action) = fs::read_to_string(&armed).await else { return Ok(()) };
    if fs::rename(&armed, &taken).await.is_err() {
        return Ok(());
    }
    match action.as_str() {
        "crash" => rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
            .map_err(DbError::internal),
        "hold" => {
            while fs::try_exists(&taken).await.unwrap_or(false) {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            Ok(())
        }
        _ => Err(DbErrorKind::Unavailable.because(format!("failpoint {name}"))),
    }
}
