//! How messages arrive. Each way hands them to the pipeline, and turns its answer into an ack or a nack.

pub(crate) mod pull;
pub(crate) mod push;
