//! Parses the sources into one table. Routes add up, a sink or table is defined once, and other keys take the last value.

use toml::de::{DeTable, DeValue};

use super::document::{Section, shift};
use super::{Reader, Source};

/// Sections whose entries are things with names, where a second definition is a clash and not an override.
const NAMED_SECTIONS: [&str; 2] = ["sinks", "tables"];

pub(crate) fn parse<'t>(sources: &'t [Source], reader: &mut Reader) -> Section<'t> {
    let mut root = DeTable::new();
    for (index, source) in sources.iter().enumerate() {
        let offset = reader.offset(index);
        let (table, errors) = DeTable::parse_recoverable(&source.text);
        for error in errors {
            reader.report_syntax(offset + error.span().map_or(0, |span| span.start), error.message());
        }
        for (key, value) in shift(table.into_inner(), offset) {
            let section: &str = key.get_ref();
            match (root.get_mut(section).map(toml::Spanned::get_mut), value.get_ref()) {
                (Some(DeValue::Array(earlier)), DeValue::Array(later)) => {
                    later.iter().cloned().for_each(|item| earlier.push(item));
                }
                (Some(DeValue::Table(earlier)), DeValue::Table(later)) => {
                    for (name, value) in later.clone() {
                        // Removed first, so that the key's position is the later one too.
                        if let Some((first, _)) = earlier.remove_entry(&name)
                            && NAMED_SECTIONS.contains(&section)
                        {
                            let first = reader.format_location(first.span().start);
                            reader.report_at(
                                name.span().start,
                                format!("{section}.{name}: already defined at {first}"),
                            );
                        }
                        earlier.insert(name, value);
                    }
                }
                (Some(_), _) => reader.report_at(
                    key.span().start,
                    format!("{section}: another file writes it in another form"),
                ),
                (None, _) => drop(root.insert(key, value)),
            }
        }
    }
    Section::new("", 0..0, root)
}
