//! Reads TOML into any settings type, and locates every error. It knows no section by name but `sinks` and `tables`.

mod diagnostic;
mod document;
mod environment;
pub(crate) mod merge;
mod reader;
mod schema;
mod values;

pub use diagnostic::{Diagnostic, Diagnostics};
pub(crate) use document::Section;
pub use document::Source;
pub use environment::Environment;
pub(crate) use reader::{LoadScope, Reader};
pub(crate) use schema::schema_of;
pub(crate) use values::{Names, switch};
pub use values::{ParseSpanError, Secret, Size, Span};
