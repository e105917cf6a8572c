//! Google's services: how they are reached, as whom, and what their errors mean.

mod access;
mod account;
mod admin;
mod failure;
mod schemas;
mod settings;

pub(crate) use access::Access;
pub(crate) use account::{Account, IdTokens};
pub(crate) use admin::{Admin, AdminError};
pub(crate) use failure::{code, explain};
pub(crate) use schemas::{SchemaClient, SchemaError};
pub(crate) use settings::PubsubSettings;
