//! What the sinks for Google's services share: their account, and the meaning of an error.

use std::path::Path;

use google_cloud_gax::error::Error;
use google_cloud_gax::error::rpc::Code;

use crate::gcp::{Account, code, explain};
use crate::message::Cause;
use crate::sink::{Invalid, Outcome, Setup};

/// `key` is where an error in the file is reported.
pub(crate) fn account(
    key: &str,
    file: Option<&Path>,
    impersonate: Option<&str>,
    setup: &mut Setup<'_>,
) -> Account {
    if let Some(Err(problem)) =
        file.and_then(|file| setup.secret_file(key, file)).map(|file| Account::parse(&file))
    {
        setup.report(Invalid::new(key, problem));
    }
    Account {
        file: file.map(|file| setup.path(key, file)),
        impersonate: impersonate.map(|name| name.trim().into()),
    }
}

/// What to do about the two errors that need an operator most often.
pub(crate) struct Advice {
    pub(crate) if_missing: String,
    pub(crate) if_denied: String,
}

impl Advice {
    pub(crate) fn classify(&self, error: &Error) -> Outcome {
        let to_cause = |advice: &str| Cause::new(format!("{}{advice}", explain(error)));
        match code(error) {
            Code::InvalidArgument => {
                Outcome::Rejected(Cause::new("it answered INVALID_ARGUMENT").with_detail(explain(error)))
            }
            Code::NotFound => Outcome::Blocked(to_cause(&format!("; {}", self.if_missing))),
            Code::PermissionDenied => Outcome::Blocked(to_cause(&format!("; {}", self.if_denied))),
            Code::Unauthenticated => Outcome::Blocked(to_cause("; check the sink's credentials")),
            Code::FailedPrecondition | Code::Unimplemented => Outcome::Blocked(to_cause("")),
            Code::ResourceExhausted => Outcome::Retry(to_cause("").overload()),
            _ => Outcome::Retry(to_cause("")),
        }
    }
}
