//! The one integration-test binary: each more would cost a link.

#![allow(clippy::unwrap_used, reason = "a failed unwrap is a failed test, in a helper too")]

mod admin;
mod authentication;
mod backpressure;
mod commands;
mod conformance;
mod console;
mod databases;
mod delivery;
mod doctor_checks;
mod documents;
mod emulator;
mod exactly_once;
#[cfg(target_os = "linux")]
mod extreme_values;
mod faults;
mod google_sinks;
mod harness;
mod http_sink;
mod layers;
mod lifecycle;
mod local_recipe;
mod log_sinks;
mod object_sink;
mod overload;
mod payloads;
mod personal;
mod postgres;
mod proxy;
mod pull;
mod quarantine;
mod reload;
mod requests;
mod schemas;
mod subscriptions_with_servers;
mod telemetry;
