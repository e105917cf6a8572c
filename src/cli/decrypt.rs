//! `pushweir decrypt`.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::PathBuf;
use std::sync::LazyLock;

use regex::bytes::Regex;

use super::sources::Sources;
use super::{Context, Failure};
use crate::encoding::text::{BYTE_ORDER_MARK, strip_bom};
use crate::settings::LoadScope;
use crate::tools::quarantine::Entry;
use crate::transform::table::seal::{Keyring, SealError};

const KEY_VARIABLE: &str = "PUSHWEIR_ENCRYPTION_KEY";

/// An encrypted value, with the quotes around it if it has them.
static TOKEN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"("?)(pw1\.[0-9a-f]{8}\.[A-Za-z0-9_-]+)("?)"#).expect("a valid pattern"));

#[derive(clap::Args)]
#[command(
    after_help = "The keys come from --config, --key-file or PUSHWEIR_ENCRYPTION_KEY, with commas between several."
)]
pub(super) struct Args {
    /// Records, a query's output or any other text; - is standard input
    #[arg(default_value = "-")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    sources: Sources,
    /// A file with a key on each line; can repeat
    #[arg(long, value_name = "FILE")]
    key_file: Vec<PathBuf>,
}

pub(super) fn run(args: &Args, context: &Context) -> Result<(), Failure> {
    let keyring = args.keyring(context)?;
    let mut out = BufWriter::new(io::stdout().lock());
    let mut failures = 0;
    for path in &args.files {
        let unreadable = |error| Failure::usage(format!("cannot read {}: {error}", path.display()));
        let input: Box<dyn Read> = if path.as_os_str() == "-" {
            Box::new(io::stdin())
        } else {
            Box::new(std::fs::File::open(path).map_err(unreadable)?)
        };
        let is_csv = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv"));
        for (line, number) in BufReader::new(input).split(b'\n').zip(1..) {
            let line = line.map_err(unreadable)?;
            if line.starts_with(b"\xFF\xFE") || line.starts_with(b"\xFE\xFF") {
                return Err(Failure::usage(format!("{} is UTF-16; save it as UTF-8", path.display())));
            }
            let clear = decrypt(&line, &keyring, is_csv).inspect_err(|error| {
                failures += 1;
                if failures <= 10 {
                    tracing::warn!(event = "decrypt_failed", "{}:{number}: {error}", path.display());
                }
            });
            out.write_all(clear.as_ref().unwrap_or(&line)).and_then(|()| out.write_all(b"\n"))?;
        }
    }
    out.flush()?;
    if failures > 0 {
        Err(Failure::running(format!("{failures} lines are printed as they were")))
    } else {
        Ok(())
    }
}

impl Args {
    fn keyring(&self, context: &Context) -> Result<Keyring, Failure> {
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path)
                .map_err(|error| Failure::usage(format!("cannot read {}: {error}", path.display())))
        };
        let mut texts: Vec<_> = self.key_file.iter().map(read).collect::<Result<_, _>>()?;
        texts.extend(context.environment.get(KEY_VARIABLE).map(Into::into));
        let has_config = !self.sources.read(context)?.is_empty();
        let mut keyring = if has_config {
            self.sources.load_offline(context, LoadScope::Keys)?.keyring
        } else {
            Keyring::default()
        };
        for key in texts
            .iter()
            .flat_map(|text| text.split([',', '\n', '\r', BYTE_ORDER_MARK]))
            .map(str::trim)
            .filter(|key| !key.is_empty())
        {
            keyring.add(key).map_err(Failure::usage)?;
        }
        if keyring.is_empty() {
            return Err(Failure::usage(format!(
                "there is no key: give a --config with one, --key-file or {KEY_VARIABLE}"
            )));
        }
        Ok(keyring)
    }
}

/// In JSON a value comes back with its type. Elsewhere it comes back as plain text, quoted if it is a field of CSV.
fn decrypt(line: &[u8], keyring: &Keyring, is_csv: bool) -> Result<Vec<u8>, SealError> {
    let text = strip_bom(str::from_utf8(line).unwrap_or_default()).trim();
    let is_json = text.starts_with(['{', '[', '"']);
    if let Some(mut entry) =
        is_json.then(|| Entry::parse(text).ok()).flatten().flatten().filter(|entry| entry.fault.encrypted)
    {
        entry.decrypt(keyring)?;
        return Ok(entry.line.into());
    }
    let mut clear = Vec::with_capacity(line.len());
    let mut end = 0;
    let may_be_csv = is_csv || (line.contains(&b',') && !text.starts_with(['{', '[']));
    for found in TOKEN.captures_iter(line) {
        let whole = found.get_match();
        let (_, [before, token, after]) = found.extract();
        let json = keyring.open(&String::from_utf8_lossy(token))?;
        clear.extend(&line[end..whole.start()]);
        end = whole.end();
        let plain = || serde_json::from_str::<String>(&json).unwrap_or_else(|_| json.clone());
        let is_field = may_be_csv
            && before == after
            && matches!(line[..whole.start()].last(), None | Some(b','))
            && matches!(line.get(end), None | Some(b',' | b'\r'));
        if is_field && (!before.is_empty() || plain().contains([',', '"', '\n', '\r'])) {
            clear.extend(format!("\"{}\"", plain().replace('"', "\"\"")).as_bytes());
        } else if before.is_empty() || after.is_empty() {
            clear.extend([before, plain().as_bytes(), after].concat());
        } else {
            clear.extend(json.as_bytes());
        }
    }
    clear.extend(&line[end..]);
    Ok(clear)
}
