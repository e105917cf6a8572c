//! JSON Schemas of settings types.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::{Names, Secret, Size, Span};

/// A type's schema, with nothing left to look up and without the nulls that TOML does not have.
pub(crate) fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    normalize_schema(&mut schema);
    if let Some(fields) = schema.as_object_mut() {
        fields.remove("title");
    }
    schema
}

fn normalize_schema(schema: &mut Value) {
    match schema {
        Value::Array(items) => {
            items.retain(|item| !item.is_null() && *item != "null" && *item != json!({ "type": "null" }));
            items.iter_mut().for_each(normalize_schema);
        }
        Value::Object(fields) => {
            fields.values_mut().for_each(normalize_schema);
            fields.retain(|key, value| match key.as_str() {
                "format" => !value.is_string(),
                // An object with a description is a setting that is itself named `default`.
                "default" => is_scalar(value) || value.get("description").is_some(),
                _ => true,
            });
            if let Some(Value::String(text)) = fields.get_mut("description") {
                *text = text.replace('\n', " ");
            }
            if let Some([only]) = fields.get("type").and_then(Value::as_array).map(Vec::as_slice) {
                fields.insert("type".into(), only.clone());
            }
            if let Some([Value::Object(only)]) =
                fields.get("anyOf").and_then(Value::as_array).cloned().as_deref()
            {
                fields.remove("anyOf");
                for (key, value) in only {
                    fields.entry(key).or_insert(value.clone());
                }
            }
        }
        _ => {}
    }
}

/// Null and an empty string, list or table stand for an absent key, so they are not reported as defaults.
fn is_scalar(value: &Value) -> bool {
    value.is_boolean() || value.is_number() || value.as_str().is_some_and(|text| !text.is_empty())
}

macro_rules! impl_json_schema {
    ($($kind:ty => $schema:tt),* $(,)?) => {$(
        impl JsonSchema for $kind {
            fn schema_name() -> Cow<'static, str> {
                stringify!($kind).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

impl_json_schema! {
    Size => { "title": "size", "type": ["string", "integer"] },
    Span => { "title": "time", "type": "string" },
    Names => { "title": "string or list", "type": ["string", "array"], "items": { "type": "string" } },
    Secret => {
        "title": "secret",
        "type": ["string", "object"],
        "patternProperties": { "^(env|file)$": { "type": "string" } },
        "additionalProperties": false,
        "minProperties": 1,
        "maxProperties": 1,
    },
}
