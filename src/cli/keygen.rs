//! `pushweir keygen`.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use super::{Failure, say};
use crate::tools::simulator::Issuer;

pub(super) const KEY_FILE: &str = "pushweir-key.pem";
pub(super) const LOCAL_ACCOUNT: &str = "push@local.example";
const KEY_SET_FILE: &str = "pushweir-keys.json";

#[derive(clap::Args)]
pub(super) struct Args {
    /// The directory to write pushweir-key.pem and pushweir-keys.json in [default: this one]
    #[arg(long, value_name = "DIRECTORY")]
    out: Option<PathBuf>,
}

pub(super) fn run(args: &Args) -> Result<(), Failure> {
    let output_directory = args.out.clone().unwrap_or_default();
    let key = output_directory.join(KEY_FILE);
    let key_set = output_directory.join(KEY_SET_FILE);
    if let Some(taken) = [&key, &key_set].into_iter().find(|path| path.exists()) {
        return Err(Failure::usage(format!(
            "{} exists; use it, remove it, or choose another --out",
            taken.display()
        )));
    }
    let issuer = Issuer::generate().map_err(Failure::running)?;
    let written = fs::create_dir_all(&output_directory)
        .and_then(|()| File::options().write(true).create_new(true).mode(0o600).open(&key))
        .and_then(|mut file| file.write_all(issuer.pem().as_bytes()))
        .and_then(|()| fs::write(&key_set, format!("{:#}\n", issuer.key_set())));
    written.map_err(|error| Failure::running(format!("cannot write {}: {error}", key.display())))?;
    let [key, key_set] =
        [key, key_set].map(|path| shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned());
    Ok(say!(
        "Wrote the private key {key} and its key set {key_set}. Try them in two terminals:\n\n  \
         pushweir serve --listen 127.0.0.1:8080 --keys-url {key_set} \\\n    \
         --audience http://127.0.0.1:8080/push --service-account {LOCAL_ACCOUNT}\n\n  \
         pushweir push http://127.0.0.1:8080/push --key {key} --generate 10"
    )?)
}
