//! From a message's bytes to the data of its records, with no I/O.

pub(crate) mod cel;
pub(crate) mod codec;
pub(crate) mod table;
mod transformer;

pub(crate) use transformer::{TransformResult, Transformer};
