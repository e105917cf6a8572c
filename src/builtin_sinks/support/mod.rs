//! What several sink types share.

#[cfg(feature = "arrow")]
pub(super) mod arrow;
pub(super) mod client;
pub(super) mod google;
pub(super) mod intake;
pub(super) mod lines;
pub(super) mod republish;
pub(super) mod rows;
