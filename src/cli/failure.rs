//! How a command fails, and the exit status that follows.

use std::fmt::Display;
use std::io;
use std::process::ExitCode;

use crate::gcp::AdminError;
use crate::message::InvalidResourceName;
use crate::settings::Diagnostics;
use crate::telemetry::LogFormat;
use crate::tools::subscription;

#[derive(Debug)]
pub(super) enum Failure {
    /// Bad usage or configuration.
    Usage(String),
    /// Something failed while running.
    Running(String),
    /// The reader of standard output has all that it wants.
    ClosedPipe,
}

impl Failure {
    pub(super) fn usage(message: impl Display) -> Self {
        Self::Usage(message.to_string())
    }

    pub(super) fn running(message: impl Display) -> Self {
        Self::Running(message.to_string())
    }

    pub(super) fn report(self, format: LogFormat) -> ExitCode {
        let (message, status) = match self {
            Self::Usage(message) => (message, 2),
            Self::Running(message) => (message, 1),
            Self::ClosedPipe => return ExitCode::SUCCESS,
        };
        match format {
            LogFormat::Json => tracing::error!(event = "command_failed", "{message}"),
            LogFormat::Text => eprintln!("error: {message}"),
        }
        ExitCode::from(status)
    }
}

impl From<Diagnostics> for Failure {
    fn from(diagnostics: Diagnostics) -> Self {
        Self::usage(diagnostics)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::BrokenPipe { Self::ClosedPipe } else { Self::running(error) }
    }
}

impl From<InvalidResourceName> for Failure {
    fn from(error: InvalidResourceName) -> Self {
        Self::usage(error)
    }
}

impl From<AdminError> for Failure {
    fn from(error: AdminError) -> Self {
        Self::running(error)
    }
}

impl From<subscription::Error> for Failure {
    fn from(error: subscription::Error) -> Self {
        if matches!(error, subscription::Error::Admin(_)) { Self::running(error) } else { Self::usage(error) }
    }
}
