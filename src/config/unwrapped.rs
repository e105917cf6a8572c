//! An unwrapped route gets its attributes as HTTP headers: in lower case, and only under some names.

use std::sync::Arc;

use crate::ingress::push::format::can_be_attribute;
use crate::pipeline::RouteSettings;
use crate::settings::{Reader, Section};
use crate::transform::Transformer;
use crate::transform::cel::AttributeName;
use crate::transform::table::Source;

/// Makes attribute names with capitals match, since wrapped routes may share the expression or the table, and
/// reports those that never can.
pub(super) fn adapt_to_headers(reader: &mut Reader, section: &Section<'_>, transformer: &mut Transformer) {
    transformer.has_lowercase_attributes = true;
    let filter = transformer.filter.iter().map(|filter| ("filter", filter));
    let conditions = transformer.conditions.values().map(|condition| ("sinks", condition));
    let transform = transformer.transform.iter().map(|transform| ("transform", transform));
    for (key, expression) in filter.chain(conditions).chain(transform) {
        for AttributeName { name, is_lookup } in expression.attribute_names() {
            check_name(reader, section, key, name);
            let lowercase = name.to_ascii_lowercase();
            if !is_lookup && *name != lowercase {
                let problem =
                    format!("an unwrapped push has attribute {name:?} in lower case; write {lowercase:?}");
                reader.report(section, key, problem);
            }
        }
    }
    if let Some(table) = &mut transformer.table {
        // Optional columns are left to `check_optional_columns`, which needs all routes.
        for column in table.columns.iter().filter(|column| column.is_required) {
            if let Source::Attribute(name) = &column.source {
                check_name(reader, section, "table", name);
            }
        }
        *table = Arc::new(table.with_lowercase_attributes());
    }
}

/// Reports a column that would always be null, because every route of its table is unwrapped.
pub(super) fn check_optional_columns(
    reader: &mut Reader,
    section: &Section<'_>,
    route: &RouteSettings,
    routes: &[RouteSettings],
) {
    let Some(table) = &route.transformer.table else { return };
    let shares_table = |other: &&RouteSettings| {
        other.transformer.table.as_ref().is_some_and(|other| other.schema.name() == table.schema.name())
    };
    if !routes.iter().filter(shares_table).all(|other| other.transformer.has_lowercase_attributes) {
        return;
    }
    for column in table.columns.iter().filter(|column| !column.is_required) {
        if let Source::Attribute(name) = &column.source {
            check_name(reader, section, "table", name);
        }
    }
}

fn check_name(reader: &mut Reader, section: &Section<'_>, key: &str, name: &str) {
    if !can_be_attribute(name) {
        let problem = format!(
            "an unwrapped push never has the attribute {name:?}: it is not a valid header name, or it is that of a \
             credential, HTTP, a proxy or tracing; use format = \"wrapped\", or another attribute"
        );
        reader.report(section, key, problem);
    }
}
