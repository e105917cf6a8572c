//! Refuses a route whose transform would store a personal value in clear.

use std::collections::BTreeSet;

use crate::settings::{Reader, Section};
use crate::transform::Transformer;
use crate::transform::cel::{Flow, Input};
use crate::transform::table::{Column, Source};

/// Every record has a message's other fields in clear.
pub(super) const ENCRYPTABLE_FIELDS: [&str; 3] = ["data", "attributes", "ordering_key"];

/// The row is the only output to check: no sink of such a route gets the message's content in any other way.
pub(super) fn check_transform(reader: &mut Reader, section: &Section<'_>, transformer: &Transformer) {
    let (Some(transform), Some(table)) = (&transformer.transform, &transformer.table) else { return };
    if table.keyring.is_none() {
        return;
    }
    let data = transform.analyze_flow();
    let clear_columns: Vec<(&Column, BTreeSet<Input>)> = table
        .columns
        .iter()
        .filter(|column| !column.is_personal)
        .map(|column| (column, get_flow(&column.source, &data).all_inputs()))
        .collect();
    for personal in table.columns.iter().filter(|column| column.is_personal) {
        let (sources, clear_fields): (Vec<_>, Vec<_>) = get_flow(&personal.source, &data)
            .sources()
            .into_iter()
            .partition(|source| ENCRYPTABLE_FIELDS.contains(&source.variable));
        if let ([], [field, ..]) = (&sources[..], &clear_fields[..]) {
            let problem = format!(
                "personal column {:?} is made of {field}, which every record has in clear; remove personal",
                personal.name
            );
            reader.report(section, "transform", problem);
        }
        for (clear, inputs) in &clear_columns {
            let Some(source) =
                sources.iter().find(|source| inputs.iter().any(|input| input.can_reveal(source)))
            else {
                continue;
            };
            let problem = format!(
                "column {:?} of table {:?} is stored in clear and can read {source}, the source of personal column \
                 {:?}; make it personal too, or build it from other fields, each named by a fixed key",
                clear.name,
                table.schema.name(),
                personal.name
            );
            reader.report(section, "transform", problem);
        }
    }
}

/// `data` is the transform's result. Attributes and metadata reach a column without it.
fn get_flow(source: &Source, data: &Flow) -> Flow {
    match source {
        Source::Path(keys) => match keys.split_first() {
            Some((first, rest)) => rest.iter().fold(data.select_key(first), |flow, key| flow.select_key(key)),
            None => data.clone(),
        },
        Source::Metadata("data") => data.clone(),
        Source::Metadata(field) => Flow::of_variable(field),
        Source::Attribute(name) => Flow::of_variable("attributes").select_key(name),
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Config;
    use crate::settings::{Environment, Source};
    use crate::sink::Registry;

    const COLUMNS: &str =
        "{ name = 'email', type = 'json', personal = true }, { name = 'note', type = 'json' }";

    fn check_route(transform: &str, columns: &str) -> Result<(), String> {
        let text = format!(
            "auth.mode = 'none'\nsinks.out.type = 'stdout'\n\
             routes = [{{ name = 'main', sinks = ['out'], table = 'people', transform = {transform:?} }}]\n\
             [tables.people]\nencryption_key = '{}='\ncolumns = [{columns}]",
            "A".repeat(43)
        );
        let config =
            Config::load(&[Source::text("test", text)], &Environment::default(), &Registry::builtin());
        config.map(drop).map_err(|problems| problems.to_string())
    }

    fn assert_refused(transform: &str, columns: &str) {
        let problem = check_route(transform, columns).expect_err(transform);
        assert!(
            problem.contains("column \"note\" of table \"people\" is stored in clear"),
            "{transform}: {problem}"
        );
    }

    #[test]
    fn a_clear_column_that_can_read_a_personal_source_is_refused() {
        for note in [
            "data.user.email",
            "'from ' + data['user'].?email.orValue('').lowerAscii()",
            "data",
            "data.user",
            "data.user.email.domain",
            "has(data.user.email.verified)",
            "size(data.user.email)",
            "data.user[data.field]",
            "data.user.map(key, data.user[key])",
            "[data.user].map(user, user.email)[0]",
            "[1].map(data, .data.user.email)",
            "data.?user.optMap(user, user.email).value()",
            "{'a': {'b': data.user}}.a.b.email",
            "{data.user.email: 1}",
            "data.user.email.endsWith('.gov') ? 1 : 0",
            "{'a@example.com': 1}[data.user.email]",
            "['a', 'b'].filter(letter, data.user.email.startsWith(letter))",
            "['a', 'b'].exists(letter, data.user.email == letter)",
            "size([?optional.ofNonZeroValue(data.user.email)])",
        ] {
            assert_refused(&format!("{{'email': data.user.email, 'note': {note}}}"), COLUMNS);
        }
        assert_refused("{'email': data.age > 17 ? 'adult' : 'minor', 'note': data.age}", COLUMNS);
        for email in [
            "data.c.filter(k, k == data.email)",
            "data.c.map(k, k == data.email, data.name)",
            "data.c.filter(k, k == data.email).map(k, data.name)",
            "{'a@b.c': data.name}[data.email]",
            "data.names[?data.email].orValue('')",
            "(data.email.endsWith('.gov') ? 'official ' : '') + data.name",
            "[data.c.exists_one(k, k == data.email), data.name]",
        ] {
            assert_refused(&format!("{{'email': {email}, 'note': data.email}}"), COLUMNS);
        }
        assert_refused("{data.key: data.value}", COLUMNS);
        assert_refused("data.old ? {'email': data.a} : {'note': data.a}", COLUMNS);
    }

    #[test]
    fn attributes_and_the_ordering_key_are_sources_too() {
        let clear = "{ name = 'note', type = 'json' }";
        for (from, note) in [("@attributes.email", "attributes['email']"), ("@ordering_key", "ordering_key")]
        {
            let personal = format!("{{ name = 'email', type = 'text', personal = true, from = '{from}' }}");
            assert_refused(&format!("{{'note': {note}}}"), &format!("{personal}, {clear}"));
        }
        let columns = COLUMNS.replace(clear, "{ name = 'note', type = 'json', from = '@attributes' }");
        assert_refused("{'email': attributes.email}", &columns);
        assert!(check_route("{'email': message_id}", COLUMNS).unwrap_err().contains("has in clear"));
    }

    #[test]
    fn a_transform_that_keeps_personal_sources_apart_is_accepted() {
        for transform in [
            "data",
            "data.customer",
            "{'email': data.user.email.lowerAscii(), 'note': data.user.plan + attributes.env, 'unused': data}",
            "{'email': data.email, 'note': [has(data.email), data.email != null, data.?email.hasValue()]}",
            "{?'email': data.?email.optMap(email, email.trim()), 'note': data.note}",
            "{'email': data.kind == 'user' ? data.email : null, 'note': data.kind}",
            "{'email': data.people.map(each, each.email), 'note': data.people.map(each, each.role)}",
            "{'email': data.people[0].email, 'note': size(data.people.filter(each, each.active))}",
            "has(data.email) ? {'email': data.email, 'note': 1} : {'email': data.mail, 'note': 2}",
            "{'email': data.email + message_id, 'note': message_id}",
        ] {
            assert_eq!(check_route(transform, COLUMNS), Ok(()), "{transform}");
        }
    }

    #[test]
    fn a_flow_that_doubles_in_every_loop_is_refused_without_being_expanded() {
        let loops = ".map(x, {'a': x, 'b': x})".repeat(50);
        assert_refused(&format!("{{'email': data.email, 'note': [data.email]{loops}}}"), COLUMNS);
    }
}
