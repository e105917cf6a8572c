//! Conversions between bytes, text and JSON.

pub(crate) mod base64;
pub(crate) mod json;
pub(crate) mod text;
