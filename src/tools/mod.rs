//! What the commands do besides serving.

pub(crate) mod dry_run;
pub(crate) mod quarantine;
pub mod simulator;
pub(crate) mod subscription;
