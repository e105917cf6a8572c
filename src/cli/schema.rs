//! `pushweir schema`.

use std::path::PathBuf;

use super::cloud::Cloud;
use super::samples::{self, Split};
use super::temporary_subscription::TemporarySubscription;
use super::{Context, Failure, say};
use crate::config::schema;
use crate::settings::Span;
use crate::transform::codec::{self, Data};
use crate::transform::table::infer::Field;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Print a [tables.NAME] block that all of some sample messages fit
    Infer(Box<Infer>),
    /// Print the JSON Schema of the configuration, for editors
    Config {
        /// Print it as a reference page
        #[arg(long)]
        markdown: bool,
    },
}

#[derive(clap::Args)]
pub(super) struct Infer {
    /// A JSON object, an array, JSON Lines, or pushweir's own records; - is standard input
    #[arg(required_unless_present = "topic", conflicts_with = "topic")]
    files: Vec<PathBuf>,
    /// The table's name [default: the first file's, or the topic's]
    #[arg(long)]
    name: Option<String>,
    /// Sample this topic's live messages, as the route that names it decodes them if there is one
    #[arg(long, help_heading = "Live messages")]
    topic: Option<String>,
    /// Stop after this many
    #[arg(long, default_value = "100", value_parser = clap::value_parser!(u64).range(1..), help_heading = "Live messages")]
    count: u64,
    /// Stop after this long
    #[arg(long, value_name = "TIME", default_value = "120s", help_heading = "Live messages")]
    timeout: Span,
    #[command(flatten)]
    cloud: Cloud,
}

pub(super) async fn run(command: Command, context: &Context) -> Result<(), Failure> {
    match command {
        Command::Infer(args) => infer(&args, context).await,
        Command::Config { markdown: true } => {
            Ok(say!("{}", schema::reference(&context.registry).trim_end())?)
        }
        Command::Config { markdown: false } => Ok(say!("{:#}", schema::document(&context.registry))?),
    }
}

async fn infer(args: &Infer, context: &Context) -> Result<(), Failure> {
    let mut root = Field::default();
    let default_name = match &args.topic {
        Some(topic) => Some(add_live(&mut root, topic, args, context).await?),
        None => {
            add_files(&mut root, &args.files)?;
            args.files
                .first()
                .and_then(|path| path.file_prefix()?.to_str())
                .filter(|stem| *stem != "-")
                .map(Into::into)
        }
    };
    let block = root.to_toml(args.name.as_deref().or(default_name.as_deref()).unwrap_or("events"));
    Ok(say!("{}", block.ok_or_else(|| Failure::usage("there are no samples"))?)?)
}

fn add_sample(root: &mut Field, data: &Data<'_>) -> Result<(), Box<dyn std::error::Error>> {
    Ok(root.add_sample(if let Data::Json(json) = data { json } else { "" })?)
}

/// Gives the topic's short name. A live topic can have unusable messages, which are counted and skipped.
async fn add_live(root: &mut Field, topic: &str, args: &Infer, context: &Context) -> Result<String, Failure> {
    let subscription = TemporarySubscription::new(topic, None, &args.cloud, context)?;
    let mut sample_count = 0;
    let mut errors = Vec::new();
    let revision_loader = super::preview::RevisionLoader::new(&subscription);
    let each = |message: crate::message::Message| {
        revision_loader.load_revision(&message)?;
        let data = subscription
            .route
            .as_ref()
            .map_or(Ok(codec::guess(&message.data)), |route| route.transformer.decoder.decode(&message));
        match data
            .map_err(|cause| format!("is unusable: {cause}").into())
            .and_then(|data| add_sample(root, &data))
        {
            Ok(()) => sample_count += 1,
            Err(error) => errors.push(error),
        }
        Ok(())
    };
    subscription.read(Some(args.count), Some(args.timeout.0), each).await?;
    if let Some(error) = errors.first() {
        tracing::warn!(
            event = "samples_skipped",
            "{} messages were left out; the first {error}",
            errors.len()
        );
    }
    if sample_count == 0 {
        return Err(Failure::running(format!(
            "no JSON message was published to {} in that time",
            subscription.topic
        )));
    }
    eprintln!("from {sample_count} messages");
    Ok(subscription.topic.id().into())
}

fn add_files(root: &mut Field, files: &[PathBuf]) -> Result<(), Failure> {
    for path in files {
        for (sample, number) in samples::read_rows(path, Split::Json).zip(1_u64..) {
            let message = samples::message(sample.map_err(Failure::usage)?);
            add_sample(root, &codec::guess(&message.data))
                .map_err(|error| Failure::usage(format!("{}: sample {number} {error}", path.display())))?;
        }
    }
    Ok(())
}
