//! Protocol Buffers, from a `.proto` definition that is compiled here.

use std::path::Path;

use prost_reflect::{DynamicMessage, MessageDescriptor, SerializeOptions};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver, IncludeFileResolver};

use super::error::DecodeError;
use super::revisions::{Bounded, Schema};
use super::{protobuf_json, protobuf_wire};

/// Names as in the schema, and every field present, so that an expression or a column finds a 0 as it does a 1.
const AS_JSON: SerializeOptions = SerializeOptions::new()
    .use_proto_field_name(true)
    .skip_default_fields(false)
    .stringify_64_bit_integers(false);
const MAIN_FILE: &str = "the schema";
/// The well-known types that an `Any` can hold although the schema does not import them.
const WELL_KNOWN_FILES: [&str; 6] = ["duration", "empty", "field_mask", "struct", "timestamp", "wrappers"];

pub(crate) struct Protobuf(MessageDescriptor);

struct MainFile(String);

impl FileResolver for MainFile {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        if name == MAIN_FILE {
            File::from_source(name, &self.0)
        } else {
            Err(protox::Error::file_not_found(name))
        }
    }
}

impl Protobuf {
    /// Imports are Google's well-known types, and the files in `import_directory`.
    /// Without a `name`, the file must have one top-level message.
    pub(crate) fn parse(
        text: &str,
        import_directory: Option<&Path>,
        name: Option<&str>,
    ) -> Result<Self, String> {
        let mut files = ChainFileResolver::new();
        files.add(MainFile(text.into()));
        if let Some(directory) = import_directory {
            files.add(IncludeFileResolver::new(directory.into()));
        }
        files.add(GoogleFileResolver::new());
        let mut compiler = protox::Compiler::with_file_resolver(files);
        // Only the Debug form has the line and column.
        compiler.open_file(MAIN_FILE).map_err(|error| format!("{error:?}"))?;
        if compiler.descriptor_pool().get_message_by_name("google.protobuf.Any").is_some() {
            for name in WELL_KNOWN_FILES {
                // It fails only if the schema has its own definition of the type, which is then used.
                let _ = compiler.open_file(format!("google/protobuf/{name}.proto"));
            }
        }
        let pool = compiler.descriptor_pool();
        let messages: Vec<_> = pool
            .get_file_by_name(MAIN_FILE)
            .iter()
            .flat_map(|file| file.messages().collect::<Vec<_>>())
            .collect();
        let found = match (name, &messages[..]) {
            (None, [only]) => Some(only.clone()),
            (None, _) => None,
            (Some(name), _) => pool
                .get_message_by_name(name)
                .or(messages.iter().find(|message| message.name() == name).cloned()),
        };
        let names: Vec<_> = messages.iter().map(MessageDescriptor::full_name).collect();
        found
            .map(Self)
            .ok_or_else(|| format!("set message_type to one of its messages: {}", names.join(", ")))
    }
}

impl Schema for Protobuf {
    fn read_binary(&self, data: &[u8], out: &mut Bounded) -> Result<(), DecodeError> {
        protobuf_wire::check(data, &self.0)?;
        write(&DynamicMessage::decode(self.0.clone(), data)?, out)
    }

    fn read_json(&self, text: &str, out: &mut Bounded) -> Result<(), DecodeError> {
        let mut json = serde_json::from_str(text)?;
        protobuf_json::check_message(&mut json, &self.0)?;
        write(&DynamicMessage::deserialize(self.0.clone(), json)?, out)
    }

    fn imports(&self) -> Vec<String> {
        let names = self.0.parent_pool().files().map(|file| file.name().to_owned());
        names.filter(|name| name != MAIN_FILE && !name.starts_with("google/protobuf/")).collect()
    }
}

/// The message type that an `Any`'s `type_url` names, if the schema of `any` has it.
pub(super) fn find_packed_type(any: &MessageDescriptor, type_url: &str) -> Option<MessageDescriptor> {
    any.parent_pool().get_message_by_name(type_url.rsplit_once('/')?.1)
}

fn write(message: &DynamicMessage, out: &mut Bounded) -> Result<(), DecodeError> {
    message.serialize_with_options(&mut serde_json::Serializer::new(out), &AS_JSON).map_err(DecodeError::from)
}
