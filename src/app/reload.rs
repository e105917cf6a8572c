//! Applies a new configuration with no request lost or nacked.
//!
//! A request keeps the snapshot that it arrived under. A replaced sink's worker ends after its last request.

use std::sync::Arc;

use super::{App, StartError};
use crate::config::Config;
use crate::pipeline::ConfigSnapshot;
use crate::settings::Diagnostics;

impl App {
    /// Changes routes, identities and sinks. On an error nothing changes.
    pub(crate) async fn reload(&self, config: Config) -> Result<(), StartError> {
        let state = &self.state;
        let _reload_guard = state.reload_lock.lock().await;
        let ports_changed = config.server != state.server || config.admin != state.admin;
        let previous = state.pipeline.snapshot();
        let admin_token = config.admin_token.clone();
        let opened = ConfigSnapshot::open(
            config.into_pipeline_settings(),
            &state.pipeline.limiter,
            &state.workers,
            &state.pipeline.telemetry,
            Some(&previous),
        )
        .await;
        let snapshot = opened.inspect_err(|error| self.record_reload_error(&error.to_string()))?;
        let mut retired = state.retired.lock();
        retired.retain(|snapshot| snapshot.strong_count() > 0);
        retired.push(Arc::downgrade(&previous));
        let routes = snapshot.router.routes().len();
        let sinks = snapshot.sinks.len();
        state.pipeline.set_snapshot(snapshot);
        *state.admin_token.lock() = admin_token;
        state.pull_supervisor.reconcile(&state.pipeline);
        *state.reload_error.lock() = None;
        tracing::info!(event = "config_reloaded", routes, sinks, "reloaded the configuration");
        if ports_changed {
            tracing::warn!(
                event = "restart_required",
                "[server] or [admin] has changed, which takes effect only at a restart"
            );
        }
        Ok(())
    }

    /// Notes that a new configuration could not be read.
    pub(crate) fn report_reload_failure(&self, diagnostics: &Diagnostics) {
        self.record_reload_error(&diagnostics.to_string());
    }

    fn record_reload_error(&self, reason: &str) {
        tracing::error!(
            event = "config_reload_failed",
            "reload failed, so the previous configuration stays in use: {reason}"
        );
        *self.state.reload_error.lock() = Some(reason.into());
    }
}
