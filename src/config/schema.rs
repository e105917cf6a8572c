//! The configuration's JSON Schema and its reference page, both made from the types that read it.

use std::borrow::Cow;
use std::fmt::Write;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use super::auth::RawAuth;
use super::pubsub::RawPubsub;
use super::routes::RawRoute;
use super::server::{RawAdmin, RawServer};
use super::sinks::RawSink;
use super::tables::RawTable;
use super::transform::SinkChoice;
use crate::settings::schema_of;
use crate::sink::Registry;

/// The schema of a whole file, for editors.
pub(crate) fn document(registry: &Registry) -> Value {
    let sink = |(name, own): (&str, Option<Value>)| {
        let mut schema = own.unwrap_or_else(|| json!({ "type": "object" }));
        let mut keys = properties(&schema_of::<RawSink>());
        keys.extend(properties(&schema));
        keys["type"] = json!({ "const": name });
        schema["required"] =
            schema["required"].as_array().into_iter().flatten().cloned().chain([json!("type")]).collect();
        schema["properties"] = keys.into();
        schema
    };
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "pushweir configuration",
        "type": "object",
        "additionalProperties": false,
        "definitions": { "route": schema_of::<RawRoute>() },
        "properties": {
            "server": schema_of::<RawServer>(),
            "admin": schema_of::<RawAdmin>(),
            "auth": schema_of::<RawAuth>(),
            "pubsub": schema_of::<RawPubsub>(),
            "route_defaults": { "$ref": "#/definitions/route" },
            "routes": { "type": "array", "items": { "allOf": [{ "$ref": "#/definitions/route" }, { "required": ["name"] }] } },
            "tables": { "type": "object", "additionalProperties": schema_of::<RawTable>() },
            "sinks": { "type": "object", "additionalProperties": { "oneOf": registry.schemas().map(sink).collect::<Vec<_>>() } },
        },
    })
}

/// Every key, as Markdown.
pub(crate) fn reference(registry: &Registry) -> String {
    let mut page = String::from(
        "# Configuration reference\n\nMade by `pushweir schema config --markdown` from the types that read the file. \
         [Configuration](configuration.md)\nexplains sizes, times and secrets, and how files merge.\n",
    );
    let sections = [
        ("`[server]`", schema_of::<RawServer>()),
        ("`[admin]`", schema_of::<RawAdmin>()),
        ("`[auth]`", schema_of::<RawAuth>()),
        ("`[pubsub]`", schema_of::<RawPubsub>()),
        ("`[[routes]]` and `[route_defaults]`", schema_of::<RawRoute>()),
        ("`[tables.NAME]`", schema_of::<RawTable>()),
        ("`[sinks.NAME]`", schema_of::<RawSink>()),
    ];
    let sinks =
        registry.schemas().filter_map(|(name, schema)| Some((format!("### `type = \"{name}\"`"), schema?)));
    for (heading, schema) in
        sections.into_iter().map(|(title, schema)| (format!("## {title}"), schema)).chain(sinks)
    {
        let _ = write!(page, "\n{heading}\n\n{}\n", description(&schema));
        if !properties(&schema).is_empty() {
            page += "\n| Key | Type | Meaning |\n|---|---|---|\n";
            write_rows(&mut page, "", &schema);
        }
    }
    page
}

fn write_rows(page: &mut String, prefix: &str, schema: &Value) {
    for (key, property) in properties(schema) {
        let is_required = schema["required"].as_array().is_some_and(|keys| keys.contains(&json!(key)));
        let required = if is_required { "Required. " } else { "" };
        let _ = writeln!(
            page,
            "| `{prefix}{key}` | {} | {required}{} |",
            type_name(&property),
            describe_property(&property).replace('|', "\\|")
        );
        write_rows(page, &format!("{prefix}{key}."), &property);
        write_rows(page, &format!("{prefix}{key}[]."), &property["items"]);
    }
}

/// The doc comment and the default. One that the doc comment states in prose takes precedence over serde's.
fn describe_property(property: &Value) -> String {
    let text = description(property);
    match property.get("default").filter(|_| !text.contains("Default:")) {
        Some(default) => format!("{text} Default: {default}.").trim_start().into(),
        None => text.into(),
    }
}

fn type_name(schema: &Value) -> String {
    let choices = schema["oneOf"].as_array().into_iter().flatten().flat_map(|choice| {
        choice.get("const").into_iter().chain(choice["enum"].as_array().into_iter().flatten())
    });
    let choices: Vec<_> = choices
        .chain(schema["enum"].as_array().into_iter().flatten())
        .map(|choice| format!("`{choice}`"))
        .collect();
    match (schema["title"].as_str(), schema["type"].as_str()) {
        (Some(title), _) => title.into(),
        _ if !choices.is_empty() => choices.join(", "),
        (_, Some("array")) => format!("list of {}", type_name(&schema["items"])),
        (_, Some("object")) if schema["additionalProperties"].is_object() => {
            format!("table of {}", type_name(&schema["additionalProperties"]))
        }
        (_, Some("object")) => "table".into(),
        (_, other) => other.unwrap_or("any").into(),
    }
}

fn properties(schema: &Value) -> Map<String, Value> {
    schema["properties"].as_object().cloned().unwrap_or_default()
}

fn description(schema: &Value) -> &str {
    schema["description"].as_str().unwrap_or_default()
}

impl JsonSchema for SinkChoice {
    fn schema_name() -> Cow<'static, str> {
        "SinkChoice".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "title": "sink",
            "type": ["string", "object"],
            "patternProperties": { "^(name|when)$": { "type": "string" } },
            "additionalProperties": false,
            "required": ["name"],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reference_and_the_schema_report_the_defaults_of_the_code() {
        let registry = Registry::builtin();
        let page = reference(&registry);
        for (key, default) in [
            ("max_body", "\"16 MiB\""),
            ("max_requests", "10000"),
            ("mode", "\"oidc\""),
            ("ack_deadline", "\"10s\""),
            ("extract_logs", "true"),
            ("pull.max_lease", "\"1h\""),
            ("columns[].personal", "false"),
            ("retries", "8"),
            ("apply.retention", "\"7d\""),
        ] {
            let row = page.lines().find(|line| line.starts_with(&format!("| `{key}` |"))).unwrap();
            assert!(row.ends_with(&format!(" Default: {default}. |")), "{row}");
        }
        assert!(page.lines().all(|line| line.matches("Default:").count() <= 1));
        assert_eq!(
            document(&registry)["properties"]["server"]["properties"]["max_body"]["default"],
            "16 MiB"
        );
    }
}
