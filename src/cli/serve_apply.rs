//! `pushweir serve --apply`.

use std::time::Duration;

use crate::config::Config;
use crate::net::backoff::Backoff;
use crate::tools::subscription::{self, SubscriptionManager};

const APPLY_BACKOFF: Backoff = Backoff { min: Duration::from_secs(1), max: Duration::from_secs(300) };

/// Runs once the port is open, since pushes begin at once. An unreachable Pub/Sub API must not stop the server.
pub(super) async fn apply(config: Option<Config>) -> ! {
    let mut failure_count = 0_u32;
    while let Some(config) = &config
        && let Err(error) = apply_once(config).await
    {
        failure_count = failure_count.saturating_add(1);
        let delay = APPLY_BACKOFF.delay(failure_count);
        tracing::error!(
            event = "apply_failed",
            "cannot apply the subscriptions yet, and will try again in {:.1}s: {error}",
            delay.as_secs_f64()
        );
        tokio::time::sleep(delay).await;
    }
    std::future::pending().await
}

async fn apply_once(config: &Config) -> Result<(), subscription::Error> {
    let mut manager = SubscriptionManager::connect(config).await?;
    let plan = manager.plan(&config.routes.iter().collect::<Vec<_>>(), false).await?;
    plan.obstacles
        .iter()
        .for_each(|obstacle| tracing::error!(event = "apply_blocked", "not applied: {obstacle}"));
    for step in &plan.steps {
        match step.describe_loss() {
            Some(loss) => tracing::error!(
                event = "apply_step_skipped",
                "not applied, since {loss}; run `pushweir subscriptions apply`"
            ),
            None => step
                .execute(&manager.admin)
                .await
                .inspect(|()| tracing::info!(event = "apply_step_completed", "applied: {step}"))?,
        }
    }
    tracing::info!(event = "apply_completed", "finished with the subscriptions");
    Ok(())
}
