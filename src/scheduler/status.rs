//! From an error to the status of a row.

use crate::error::{Error, Result};
use crate::record::{Redactor, Settings, Status};

/// The status of a row that met this error, without the names of users, hosts and RPC servers.
/// An interruption is no fault of the row, so it is passed on and ends the study.
pub(crate) fn failure(error: &Error, settings: &Settings) -> Result<Status> {
    if matches!(error, Error::Interrupted) {
        return Err(Error::Interrupted);
    }
    let reason = Redactor::servers(&error.to_string(), &settings.load.rpc);
    Ok(Status::Failed(Redactor::for_this_machine().text(&reason)))
}
