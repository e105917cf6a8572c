//! Where a command's configuration comes from.

use std::path::PathBuf;

use toml::{Table, Value};

use super::{Context, Failure};
use crate::config::Config;
use crate::settings::{Diagnostics, LoadScope, Source};

/// The whole configuration as text, for a deployment with no volume.
const TEXT_VARIABLE: &str = "PUSHWEIR_CONFIG_TOML";

#[derive(clap::Args, Clone)]
pub(super) struct Sources {
    /// A configuration file; repeat it to merge several. PUSHWEIR_CONFIG_TOML can hold one as text
    #[arg(long, short, env = "PUSHWEIR_CONFIG", value_name = "FILE")]
    pub(super) config: Vec<PathBuf>,
}

impl Sources {
    /// The files in order, and then the variable. There may be none.
    pub(super) fn read(&self, context: &Context) -> Result<Vec<Source>, Diagnostics> {
        let text = context.environment.get(TEXT_VARIABLE).map(|text| Ok(Source::text(TEXT_VARIABLE, text)));
        self.config.iter().map(|path| Source::file(path)).chain(text).collect()
    }

    pub(super) fn required(&self, context: &Context) -> Result<Vec<Source>, Failure> {
        let sources = Some(self.read(context)?).filter(|sources| !sources.is_empty());
        sources.ok_or_else(|| Failure::usage("name the configuration with --config FILE"))
    }

    /// For a command that takes no pushes, and so needs no audience, account or keys.
    pub(super) fn load_offline(&self, context: &Context, scope: LoadScope) -> Result<Config, Failure> {
        let mut sources = self.required(context)?;
        sources.push(Source::settings("flags", &toml::toml! { auth.mode = "none" }));
        Ok(Config::read(&sources, &context.environment, &context.registry, scope)?)
    }
}

/// The configuration of a receiver: its files, and the flags that override them.
#[derive(clap::Args, Clone)]
pub(super) struct Settings {
    #[command(flatten)]
    sources: Sources,
    /// The audience of the subscription's tokens; can repeat
    #[arg(long, env = "PUSHWEIR_AUDIENCE")]
    audience: Vec<String>,
    /// A service account that may push; can repeat
    #[arg(long, env = "PUSHWEIR_SERVICE_ACCOUNT", value_name = "EMAIL", value_delimiter = ',')]
    service_account: Vec<String>,
    /// Let anyone push, as the emulator needs. Listens on loopback unless told otherwise
    #[arg(long)]
    no_auth: bool,
    /// Address and port [default: 0.0.0.0 and $PORT, else 8080]
    #[arg(long, env = "PUSHWEIR_LISTEN", value_name = "ADDRESS")]
    listen: Option<String>,
    /// The signing keys: https, a file, or http on loopback [default: Google's]
    #[arg(long, env = "PUSHWEIR_KEYS_URL", value_name = "URL")]
    keys_url: Option<String>,
}

impl Settings {
    /// The files, and then the flags as one more.
    pub(super) fn sources(&self, context: &Context) -> Result<Vec<Source>, Diagnostics> {
        let mut sources = self.sources.read(context)?;
        let mut flags = Table::new();
        if sources.is_empty() {
            flags = toml::toml! {
                routes = [{ name = "default", sinks = ["stdout"] }]
                sinks = { stdout = { type = "stdout" } }
            };
        }
        let list = |values: &Vec<String>| (!values.is_empty()).then(|| Value::from(values.clone()));
        let auth = [
            ("mode", self.no_auth.then(|| "none".into())),
            ("audience", list(&self.audience)),
            ("service_accounts", list(&self.service_account)),
            ("keys_url", self.keys_url.clone().map(Value::from)),
        ];
        let server = [("listen", self.listen.clone().map(Value::from))];
        for (name, keys) in [("auth", &auth[..]), ("server", &server)] {
            let set = keys.iter().filter_map(|(key, value)| Some((key.to_string(), value.clone()?)));
            flags.insert(name.into(), Value::Table(set.collect()));
        }
        sources.push(Source::settings("flags", &flags));
        Ok(sources)
    }

    pub(super) fn files(&self) -> &[PathBuf] {
        &self.sources.config
    }

    pub(super) fn load(&self, context: &Context, with_secrets: bool) -> Result<Config, Failure> {
        let has_identity = self.no_auth || !(self.audience.is_empty() || self.service_account.is_empty());
        if !has_identity && self.files().is_empty() && context.environment.get(TEXT_VARIABLE).is_none() {
            return Err(Failure::usage(
                "give --config FILE; or both --audience and --service-account, as set on the subscription; \
                 or --no-auth for the emulator",
            ));
        }
        let scope = if with_secrets { LoadScope::Secrets } else { LoadScope::Schemas };
        Ok(Config::read(&self.sources(context)?, &context.environment, &context.registry, scope)?)
    }
}
