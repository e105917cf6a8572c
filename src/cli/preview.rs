//! `pushweir preview`.

use tokio::runtime::Handle;
use tokio::task::block_in_place;

use super::cloud::Cloud;
use super::temporary_subscription::TemporarySubscription;
use super::{Context, Failure, pull, say};
use crate::message::Message;
use crate::pipeline::{RouteSettings, SchemaResolver};
use crate::settings::Span;
use crate::tools::dry_run::DryRun;
use crate::transform::codec::Revisions;

#[derive(clap::Args)]
#[command(
    after_help = "It reads a subscription of its own, so it sees only what is published from now on, and takes nothing\n\
                        from anyone. Nothing is stored."
)]
pub(super) struct Args {
    /// Its short or full name
    topic: String,
    /// Show what this route would make of them [default: the one that names the topic, else none]
    #[arg(long, value_name = "NAME")]
    route: Option<String>,
    /// Stop after this many
    #[arg(long, short = 'n', value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "TIME")]
    timeout: Option<Span>,
    #[command(flatten)]
    cloud: Cloud,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<(), Failure> {
    let subscription = TemporarySubscription::new(&args.topic, args.route.as_deref(), &args.cloud, context)?;
    let revision_loader = RevisionLoader::new(&subscription);
    let mut number = 0;
    let show = |message: Message| match subscription.route.as_ref().zip(subscription.config.as_ref()) {
        Some((route, config)) => {
            number += 1;
            revision_loader.load_revision(&message)?;
            Ok(say!("{}", DryRun::new(config).run_sample(number, &message, route).line)?)
        }
        None => Ok(pull::print(&message)?),
    };
    subscription.read(args.count, args.timeout.map(|span| span.0), show).await
}

/// Fetches the schema revisions of a temporary subscription's messages as a receiver would, and adds them to its route's revisions.
pub(super) struct RevisionLoader<'a> {
    revisions: Option<&'a Revisions>,
    resolver: Option<SchemaResolver>,
}

impl<'a> RevisionLoader<'a> {
    pub(super) fn new(subscription: &'a TemporarySubscription) -> Self {
        let resolver =
            subscription.route.as_ref().zip(subscription.config.as_ref()).and_then(|(route, config)| {
                // The topic on the command line stands in for the route's, so its project is allowed.
                let route = RouteSettings { topic: Some(subscription.topic.to_string()), ..route.clone() };
                SchemaResolver::new(&route, &config.pubsub, &mut None)
            });
        Self {
            revisions: subscription.route.as_ref().and_then(|route| route.transformer.decoder.revisions()),
            resolver,
        }
    }

    /// Blocks during a fetch, because the subscription's callback is synchronous.
    pub(super) fn load_revision(&self, message: &Message) -> Result<(), Failure> {
        if let Some((revisions, resolver)) = self.revisions.zip(self.resolver.as_ref())
            && let Some(name) = revisions.find_unlisted(message)
        {
            let schema = block_in_place(|| Handle::current().block_on(resolver.fetch(&name)))
                .map_err(|error| Failure::running(format!("cannot fetch schema revision {name}: {error}")))?;
            revisions.insert(name.revision_id, schema);
        }
        Ok(())
    }
}
