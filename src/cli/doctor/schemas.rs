//! Whether a route could fetch the revisions of its topics' schemas.

use std::collections::BTreeSet;

use super::Report;
use crate::gcp::PubsubSettings;
use crate::message::ResourceName;
use crate::pipeline::{FetchError, RouteSettings, SchemaResolver};
use crate::tools::subscription::{Finding, Level};
use crate::transform::codec::{RevisionName, Revisions, SchemaName};

/// Empty for a route that fetches no schema revisions.
pub(super) async fn check_topics(
    route: &RouteSettings,
    pubsub: &PubsubSettings,
    topics: &BTreeSet<String>,
) -> Report {
    let mut report = Report::new();
    if let Some(revisions) = route.transformer.decoder.revisions()
        && let Some(resolver) = SchemaResolver::new(route, pubsub, &mut None)
    {
        for topic in topics.iter().filter_map(|topic| ResourceName::topic(topic, None).ok()) {
            let finding = check_topic(&topic, &resolver, revisions).await;
            report.push((format!("route {}, schema of {topic}", route.name), vec![finding]));
        }
    }
    report
}

async fn check_topic(topic: &ResourceName, resolver: &SchemaResolver, revisions: &Revisions) -> Finding {
    let name = match resolver.client().get_topic_schema(topic).await {
        Ok(Some(name)) => name,
        Ok(None) if revisions.has_default() => {
            return Finding::new(
                Level::Ok,
                "the topic has none, so messages are read with the route's schema",
            );
        }
        Ok(None) => {
            let text = "the topic has none, and neither has the route, so a message that names no revision is \
                        unusable; set the route's schema";
            return Finding::new(Level::Warning, text);
        }
        Err(error) => {
            let text = format!("the topic cannot be read, so pubsub.schemas.get was not checked: {error}");
            return Finding::new(Level::Warning, text);
        }
    };
    let Some(schema) = SchemaName::parse(&name) else {
        return Finding::new(
            Level::Problem,
            format!("it is {name:?}, which cannot be fetched; was it deleted?"),
        );
    };
    match fetch_latest_revision(&schema, resolver).await {
        Ok(latest) => Finding::new(
            Level::Ok,
            format!(
                "{latest} was fetched with these credentials; the receiver's need pubsub.schemas.get too"
            ),
        ),
        Err(error) => {
            // The listed revisions may be all that are in use.
            let level = if revisions.has_listed() { Level::Warning } else { Level::Problem };
            let text =
                format!("messages of a revision that is not in revisions are nacked: {schema}: {error}");
            Finding::new(level, text)
        }
    }
}

async fn fetch_latest_revision(
    schema: &SchemaName,
    resolver: &SchemaResolver,
) -> Result<RevisionName, FetchError> {
    resolver.check_project(schema)?;
    let latest = resolver.client().get_revision(&schema.project, &schema.id, None).await?;
    let name = RevisionName { schema: schema.clone(), revision_id: latest.revision_id };
    resolver.fetch(&name).await?;
    Ok(name)
}
